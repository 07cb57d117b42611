import { useMemo } from "preact/hooks";
import { formatNumber } from "../../src/protocol/format";
import type { Curve, Window } from "../../src/run/timeline/model";
import { shareOf } from "./axis";

/** The drawing's own units, which are stretched to the page. */
const SIZE = 1000;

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
  // A scale that has collapsed to 0 has no place on a log axis.
  const fits = (value: number | null | undefined): value is number =>
    typeof value === "number" && (!isScale || value > 0);
  const first = Math.max(0, nearest(times, window[0]) - 1);
  const last = Math.min(times.length - 1, nearest(times, window[1]) + 1);
  const seen = values.slice(first, last + 1).filter(fits);
  if (seen.length === 0) return { path: "" };

  const low = seen.reduce((a, b) => Math.min(a, b));
  const high = seen.reduce((a, b) => Math.max(a, b));
  const level = isScale ? Math.log2 : (value: number) => value;
  const range = level(high) - level(low);
  let [path, isDrawing] = ["", false];
  for (let index = first; index <= last; index++) {
    const value = values[index];
    if (fits(value)) {
      const x = (SIZE * shareOf(window, times[index] as number)).toFixed(1);
      const y = (SIZE * (range > 0 ? (level(high) - level(value)) / range : 0.5)).toFixed(0);
      // "h0" gives a lone point its round cap.
      path += !isDrawing ? `M${x} ${y}h0` : isScale ? `H${x}V${y}` : `L${x} ${y}`;
    }
    isDrawing = fits(value);
  }
  return { path, low, high };
}

/** Of equally near ones the first, as a break has the time of the point before it. */
function nearest(times: number[], time: number): number {
  let best = 0;
  for (const [index, candidate] of times.entries()) {
    if (Math.abs(candidate - time) < Math.abs((times[best] as number) - time)) best = index;
  }
  return best;
}
