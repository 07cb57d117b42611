// One rank's curve across the restarts of its job.
import { isRestart } from "./incidents/recovery";
import type { ProcessState } from "./process";
import { startTime, trainers } from "./run";
import { type Line, Series } from "./series";

/** Each is a line of its own, and a job in a crash loop has hundreds. */
const MOST_UNDONE = 8;

interface Attempt {
  series: Series;
  firstStep?: number;
}

/** `process` and those of its rank that it is a restart of, oldest first. */
export function attemptsUpTo(
  process: ProcessState,
  processes: readonly ProcessState[],
): ProcessState[] {
  const earlier = trainers(processes).filter(
    (it) => it.lane === process.lane && startTime(it) < startTime(process),
  );
  const attempts = [process];
  for (const before of earlier.sort((a, b) => startTime(b) - startTime(a))) {
    if (isRestart({ processes: attempts.slice(0, 1) }, before)) attempts.unshift(before);
  }
  return attempts;
}

/**
 * `kept` holds the steps that led to the latest. `undone` holds those that a later attempt made
 * again, which is often where the job went wrong. The attempts come oldest first.
 */
export function joinAttempts(attempts: Attempt[], buckets: number): { kept: Line; undone: Line[] } {
  const lines = attempts.map(({ series }) => series.thinned(buckets));
  if (lines[0] && lines.length === 1) return { kept: lines[0], undone: [] };

  const kept = new Series();
  const undone: Line[] = [];
  let redoneFrom = Infinity;
  for (const [index, { steps, values }] of [...lines.entries()].reverse()) {
    const count = steps.findLastIndex((step) => step < redoneFrom) + 1;
    for (const [at, step] of steps.slice(0, count).entries()) kept.add(step, values[at] ?? NaN);
    if (count < steps.length) {
      undone.push({ steps: steps.slice(count), values: values.slice(count) });
    }
    redoneFrom = Math.min(redoneFrom, attempts[index]?.firstStep ?? Infinity);
  }
  return { kept: kept.thinned(buckets), undone: undone.slice(0, MOST_UNDONE) };
}
