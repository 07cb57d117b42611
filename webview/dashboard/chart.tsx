import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { formatNumber } from "../../src/protocol/format";
import type { Chart, Mark } from "../../src/run/dashboard";
import type { RunHeading } from "../../src/run/pages";
import { alignedData, type Backdrop, lineColor, lineDash, plotOptions, undoneLines } from "./plot";
import { Stroke } from "./stroke";
import "uplot/dist/uPlot.min.css";
import "./chart.css";

/** In points of the chart. */
const STRIDES: Record<string, number> = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -25,
  PageDown: 25,
  Home: -Infinity,
  End: Infinity,
};
const NO_CURSOR = { left: -10, top: -10 };
/** In CSS pixels, to either side of a link's step. */
const REACH = 10;

interface ChartProps {
  chart: Chart;
  backdrop: Backdrop;
  /** Only the lowest chart numbers the steps. */
  showSteps: boolean;
  /** Steps that open something when they are clicked. */
  links?: { step: number; open(): void }[];
}

/** Changes whenever a chart has to be made again, since its series and axes are set once. */
export function chartKey(run: RunHeading, chart: Chart): string {
  return [run.key, chart.metric, chart.lines.length, undoneLines(chart).length].join(" ");
}

/** The steps that the charts and their marks span. */
export function stepRange(charts: Chart[], marks: Mark[]): [number, number] {
  const lines = charts.flatMap((chart) => [...chart.lines, ...undoneLines(chart)]);
  const ends = [
    ...lines.flatMap(({ steps }) => [steps[0], steps.at(-1)]),
    ...marks.flatMap(({ first, last }) => [first, last]),
  ].filter((step) => step !== undefined);
  const first = Math.min(...ends);
  return [first, Math.max(first + 1, ...ends)];
}

export function ChartView({ chart, backdrop, showSteps, links = [] }: ChartProps) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const latestBackdrop = useRef(backdrop);
  latestBackdrop.current = backdrop;
  const [hovered, onHover] = useState<number | null>(null);
  const data = useMemo(() => alignedData(chart), [chart]);

  // Once. Later data goes in through `setData`.
  useLayoutEffect(() => {
    const element = box.current as HTMLDivElement;
    const hooks = { backdrop: () => latestBackdrop.current, onHover };
    const size = () => ({ width: element.clientWidth, height: element.clientHeight });
    const made = new uPlot({ ...plotOptions(chart, showSteps, hooks), ...size() }, data, element);
    plot.current = made;

    const resizes = new ResizeObserver(() => made.setSize(size()));
    resizes.observe(element);
    // VS Code sets the theme's variables in the root element's style.
    const themes = new MutationObserver(() => made.redraw());
    themes.observe(document.documentElement, { attributeFilter: ["style"] });
    return () => {
      resizes.disconnect();
      themes.disconnect();
      made.destroy();
    };
  }, []);
  useLayoutEffect(() => plot.current?.setData(data), [data]);

  function linkNear(left: number | undefined) {
    const away = ({ step }: { step: number }) =>
      Math.abs((plot.current?.valToPos(step, "x") ?? NaN) - (left ?? NaN));
    return links.filter((it) => away(it) <= REACH).sort((a, b) => away(a) - away(b))[0];
  }

  /** By the pointer's own position, since uPlot has no cursor over the glyphs above the plot. */
  function linkUnder({ clientX }: MouseEvent) {
    return linkNear(clientX - (plot.current?.over.getBoundingClientRect().left ?? NaN));
  }

  function moveCursor(event: KeyboardEvent): void {
    if (event.key === "Enter" && hovered !== null) linkNear(plot.current?.cursor.left)?.open();
    const stride = STRIDES[event.key];
    if (!stride || !plot.current) return;
    event.preventDefault();
    const last = data[0].length - 1;
    const to = data[0][Math.max(0, Math.min(last, (hovered ?? last) + stride))] ?? 0;
    plot.current.setCursor({ left: Math.max(0, plot.current.valToPos(to, "x")), top: 0 });
  }

  const step = hovered === null ? undefined : data[0][hovered];
  const pointed = data.slice(1).map((values) => (hovered === null ? undefined : values[hovered]));
  const undone = pointed.slice(chart.lines.length).find((value) => value !== undefined);
  return (
    <figure data-metric={chart.metric} class={showSteps ? "chart with-steps" : "chart"}>
      <figcaption aria-live={step === undefined ? "off" : "polite"}>
        <span class="title">{chart.title}</span>
        {step !== undefined && <span class="muted">step {step}</span>}
        {undone !== undefined && (
          <span class="muted">
            before the restart <Reading value={undone} />
          </span>
        )}
        {chart.lines.map(({ optimizer, label, latest }, index) => (
          <span key={optimizer} class="value">
            {chart.lines.length > 1 && (
              <span
                class="muted"
                data-tip={label ? undefined : "Optimizers are counted in the order that they step"}
              >
                <Stroke color={lineColor(index)} dash={lineDash(index)} />{" "}
                {label ?? `optimizer ${optimizer + 1}`}:{" "}
              </span>
            )}
            <Reading value={hovered === null ? latest : pointed[index]} />
          </span>
        ))}
      </figcaption>
      <div
        ref={box}
        class="plot"
        role="application"
        aria-label={`${chart.title} by step`}
        aria-description="The arrows, Page Up, Page Down, Home and End read its values. Enter opens a spike's finding."
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it takes the keys that move its cursor
        tabIndex={0}
        onKeyDown={moveCursor}
        onClick={(event) => linkUnder(event)?.open()}
        onMouseMove={(event) => event.currentTarget.classList.toggle("on-link", !!linkUnder(event))}
        onBlur={() => plot.current?.setCursor(NO_CURSOR)}
      />
    </figure>
  );
}

/** Null is a break in the line, and undefined a step on which this line has no point. */
function Reading({ value }: { value: number | null | undefined }) {
  if (value === undefined) return <span>–</span>;
  const text = value === null ? "NaN or Inf" : formatNumber(value);
  return <span class={Number.isFinite(value) ? undefined : "not-finite"}>{text}</span>;
}
