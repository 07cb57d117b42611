import { useMemo } from "preact/hooks";
import { formatNumber } from "../../src/protocol/format";
import { firstFrom } from "../../src/run/step-table";
import type { Curve, Window } from "../../src/run/timeline/model";
import { shareOf } from "./axis";

/** The drawing's own units, which are stretched to the page. */
const SIZE = 800;

interface CurveProps {
  curve: Curve;
  window: Window;
  /** The time under the pointer. */
  at?: number;
}

export function CurveView({ curve, window, at }: CurveProps) {
  const [from, to] = window;
  const { path, low, high } = useMemo(() => draw(curve, [from, to]), [curve, from, to]);
  const index = at === undefined ? undefined : nearest(curve.times, at);
  const value = index === undefined ? undefined : curve.values[index];
  return (
    <div class={`row curve ${curve.metric}`}>
      <span class="name range muted">
        <span>{high === undefined ? "" : formatNumber(high)}</span>
        {low !== undefined && low !== high && <span>{formatNumber(low)}</span>}
      </span>
      <div class="track">
        <p class="caption">
          {curve.title}
          {curve.metric === "lossScale" && <span class="muted"> (log)</span>}
          {index !== undefined && (
            <span class="muted">
              {" "}
              step {curve.steps[index]}:{" "}
              {typeof value === "number" ? formatNumber(value) : "no finite value"}
            </span>
          )}
        </p>
        <svg
          viewBox={`0 0 ${SIZE} ${SIZE}`}
          preserveAspectRatio="none"
          role="img"
          aria-label={`${curve.title} against time`}
        >
          <path d={path} />
        </svg>
      </div>
    </div>
  );
}

function draw({ metric, times, values }: Curve, window: Window) {
  const isScale = metric === "lossScale";
  // One more on each side, so that the line runs on to the edges.
  const first = Math.max(0, firstFrom(times, window[0]) - 1);
  const end = Math.min(times.length, firstFrom(times, window[1]) + 1);
  const columns: Column[] = [];
  let [low, high, isJoined] = [Infinity, -Infinity, false];
  for (let index = first; index < end; index++) {
    const value = values[index];
    // A scale that has collapsed to 0 has no place on a log axis.
    const fits = typeof value === "number" && (!isScale || value > 0);
    if (fits) {
      const x = Math.round(SIZE * shareOf(window, times[index] as number));
      const open = columns.at(-1);
      if (open?.x === x && isJoined) widen(open, value);
      else columns.push({ x, isJoined, low: value, high: value, last: value });
      low = Math.min(low, value);
      high = Math.max(high, value);
    }
    isJoined = fits;
  }
  if (columns.length === 0) return { path: "" };

  const level = isScale ? Math.log2 : (value: number) => value;
  const range = level(high) - level(low);
  const y = (value: number) =>
    Math.round(SIZE * (range > 0 ? (level(high) - level(value)) / range : 0.5));
  const strokes = columns.map(({ x, isJoined, low, high, last }) => {
    const [entry, exit] = last - low < high - last ? [high, low] : [low, high];
    const move = !isJoined ? `M${x} ` : isScale ? `H${x}V` : `L${x} `;
    return `${move}${y(entry)}V${y(exit)}`;
  });
  return { path: strokes.join(""), low, high };
}

/** The points that share one unit of width. An exported report has dozens in each. */
interface Column {
  x: number;
  isJoined: boolean;
  low: number;
  high: number;
  last: number;
}

function widen(column: Column, value: number): void {
  column.low = Math.min(column.low, value);
  column.high = Math.max(column.high, value);
  column.last = value;
}

/** Of equal times the first, as a break has the time of the point before it. */
function nearest(times: number[], time: number): number {
  const after = firstFrom(times, time);
  const [before = -Infinity, next = Infinity] = [times[after - 1], times[after]];
  return time - before < next - time ? firstFrom(times, before) : after;
}
