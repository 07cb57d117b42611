// Loss and loss scale against time, thinned to what a window can show.
import type { RunClock } from "../incidents/attempts";
import type { ProcessState } from "../process";
import type { Curve, Window } from "./model";

const TITLES = { loss: "Loss", lossScale: "Loss scale" };

/** Of one rank's attempts. `window` and the result are on the run's clock. */
export function curvesOf(
  processes: ProcessState[],
  clock: RunClock,
  window: Window,
  buckets: number,
): Curve[] {
  return (["loss", "lossScale"] as const).flatMap((metric) => {
    const measured = processes.filter(
      ({ metrics }) => metrics.optimizers.get(0)?.[metric].latest !== undefined,
    );
    const curve: Curve = { metric, title: TITLES[metric], times: [], steps: [], values: [] };
    for (const process of measured) addProcess(curve, process, clock, window, buckets);
    return measured.length > 0 ? curve : [];
  });
}

/** The lowest and the highest value of each bucket, which keeps every spike. */
function addProcess(
  curve: Curve,
  process: ProcessState,
  clock: RunClock,
  window: Window,
  buckets: number,
): void {
  const { table } = process.metrics;
  const values = table[curve.metric];
  const add = (row: number, value: number | null) => {
    curve.times.push(clock.at(process, table.times[row] as number));
    curve.steps.push(table.steps[row] as number);
    curve.values.push(value);
  };
  const [from, to] = window.map((time) => clock.own(process, time)) as Window;
  const width = (to - from) / buckets;
  // One more on each side, so that the line runs on to the edges.
  const end = Math.min(table.length, table.rowAt(to) + 1);
  let row = Math.max(0, table.rowAt(from) - 1);
  while (row < end) {
    const [first, bucketEnd] = [row, (table.times[row] as number) + width];
    let [low, high] = [-1, -1];
    do {
      const value = values[row] as number;
      if (Number.isFinite(value)) {
        if (low < 0 || value < (values[low] as number)) low = row;
        if (high < 0 || value > (values[high] as number)) high = row;
      }
    } while (++row < end && (table.times[row] as number) < bucketEnd);
    if (low < 0) add(first, null);
    else
      for (const at of new Set([Math.min(low, high), Math.max(low, high)]))
        add(at, values[at] as number);
  }
  if (end === 0) return;
  // No line joins two attempts. The last value comes first, or the break would pass for that step's.
  const last = values[end - 1] as number;
  if (Number.isFinite(last) && curve.steps.at(-1) !== table.steps[end - 1]) add(end - 1, last);
  add(end - 1, null);
}
