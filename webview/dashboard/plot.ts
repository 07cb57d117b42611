// One uPlot chart, in the editor's colours.
import uPlot from "uplot";
import { formatBriefly } from "../../src/protocol/format";
import type { Chart, Mark } from "../../src/run/dashboard";
import type { Line } from "../../src/run/series";
import { drawMarks, GLYPH_STRIP, themeColor } from "./marks";

const LINE_COLORS = ["blue", "purple", "green", "yellow"].map((hue) => `--vscode-charts-${hue}`);
const LINE_DASHES = [[], [6, 3], [8, 2, 2, 2]];
export const UNDONE = { color: "--vscode-descriptionForeground", dash: [1, 2] };
const AXIS_FONT = "10px sans-serif";

/** The charts share their marks and their range of steps. */
export interface Backdrop {
  marks: readonly Mark[];
  steps: [number, number];
}

export interface PlotHooks {
  backdrop(): Backdrop;
  /** An index into the plot's data, or null when the pointer leaves. */
  onHover(index: number | null): void;
}

export function lineColor(index: number): string {
  return LINE_COLORS[index % LINE_COLORS.length] as string;
}

export function lineDash(index: number): number[] {
  return LINE_DASHES[index % LINE_DASHES.length] as number[];
}

export function undoneLines({ lines }: Chart): Line[] {
  return lines.flatMap(({ undone }) => undone);
}

/** The steps, then each optimizer's line, then the undone ones. */
export function alignedData(chart: Chart): uPlot.AlignedData {
  const { metric } = chart;
  const lines = [...chart.lines, ...undoneLines(chart)];
  // A scale that has collapsed to 0 has no place on a log axis.
  const fits = (value: number | null) => metric !== "lossScale" || (value ?? 0) > 0;
  return uPlot.join(
    lines.map(({ steps, values }) => [steps, values.map((value) => (fits(value) ? value : null))]),
  );
}

export function plotOptions(chart: Chart, showSteps: boolean, hooks: PlotHooks): uPlot.Options {
  const isScale = chart.metric === "lossScale";
  // Functions, so that a redraw follows a change of theme.
  const axis = {
    font: AXIS_FONT,
    stroke: () => themeColor("--vscode-descriptionForeground"),
    ticks: { show: false },
    grid: { width: 1, stroke: "rgb(128 128 128 / 15%)" },
    gap: 4,
  };
  const line = (color: string, dash: number[], width: number): uPlot.Series => ({
    stroke: () => themeColor(color),
    dash,
    width,
    points: { show: false, size: 4, filter: isolatedPoints },
    ...(isScale && { paths: uPlot.paths.stepped?.({ align: 1 }) }),
  });
  return {
    width: 0,
    height: 0,
    padding: [GLYPH_STRIP, 20, showSteps ? 0 : 5, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, sync: { key: "steps" } },
    scales: {
      x: { time: false, range: () => hooks.backdrop().steps },
      y: isScale ? { distr: 3, log: 2, range: powersOfTwoAround } : {},
    },
    axes: [
      { ...axis, size: showSteps ? 18 : 0, incrs: WHOLE_STEPS, ...(!showSteps && { values: [] }) },
      {
        ...axis,
        size: 42,
        space: (_plot, _axis, _min, _max, height) => Math.max(14, Math.min(40, height / 4)),
        ...(isScale && { splits: spacedPowersOfTwo, filter: (_plot, splits) => splits }),
        values: (_plot, splits) => splits.map(isScale ? powerOfTwo : formatBriefly),
      },
    ],
    series: [
      {},
      ...chart.lines.map((_line, index) => line(lineColor(index), lineDash(index), 1.5)),
      ...undoneLines(chart).map(() => line(UNDONE.color, UNDONE.dash, 1)),
    ],
    hooks: {
      drawAxes: [(plot) => drawMarks(plot, hooks.backdrop().marks)],
      setCursor: [(plot) => hooks.onHover(plot.cursor.idx ?? null)],
    },
  };
}

const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
).flat();

/** A value with a break on both sides has no line to show it. */
function isolatedPoints(plot: uPlot, series: number): number[] {
  const values = Array.from(plot.data[series] ?? []);
  const present = [...values.keys()].filter((index) => values[index] !== undefined);
  const isValue = (at: number) => typeof values[present[at] ?? -1] === "number";
  return present.filter((_index, at) => isValue(at) && !isValue(at - 1) && !isValue(at + 1));
}

function powersOfTwoAround(_plot: uPlot, min: number | null, max: number | null): [number, number] {
  return [2 ** Math.floor(Math.log2(min ?? 1) - 1), 2 ** Math.ceil(Math.log2(max ?? 1) + 1)];
}

function spacedPowersOfTwo(plot: uPlot, _axis: number, min: number, max: number): number[] {
  const [low, high] = [Math.round(Math.log2(min)), Math.round(Math.log2(max))];
  const height = plot.bbox.height / devicePixelRatio;
  const room = Math.max(1, Math.min(6, Math.floor(height / 16)));
  const stride = Math.max(1, Math.ceil((high - low) / room));
  const count = Math.floor((high - 1 - low) / stride) + 1;
  return Array.from({ length: count }, (_, index) => 2 ** (high - 1 - index * stride)).reverse();
}

function powerOfTwo(value: number): string {
  return value >= 1 && value <= 65536 ? String(value) : `2^${Math.round(Math.log2(value))}`;
}
