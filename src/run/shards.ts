// What the ranks of a sharded model add up to. Each measures only its own shard.
import type { ProcessState } from "./process";
import { currentRanks } from "./run";
import { Series } from "./series";

/** Steps times ranks. Past this, adding them up on every refresh would be felt. */
const MAX_POINTS = 500_000;

/**
 * The gradient norm of the whole model, on the steps that every shard has recorded. Undefined if
 * the process is no shard, or the other shards are not all there.
 */
export function wholeGradNorm(
  process: ProcessState,
  processes: readonly ProcessState[],
  optimizer: number,
): Series | undefined {
  const shards = process.layout?.shards;
  if (!shards || shards.count * (process.metrics.latestStep ?? 0) > MAX_POINTS) return undefined;
  const mates = currentRanks(processes).filter(
    ({ layout, replica }) => layout?.shards?.first === shards.first && replica === process.replica,
  );
  if (mates.length !== shards.count || !mates.includes(process)) return undefined;

  const norms = new Map<number, number[]>();
  for (const { metrics } of mates) {
    const line = metrics.optimizers.get(optimizer)?.gradNorm.thinned(Infinity);
    line?.steps.forEach((step, index) => {
      if (line.steps[index + 1] === step) return; // a step that was made twice
      if (!norms.has(step)) norms.set(step, []);
      norms.get(step)?.push(line.values[index] ?? Number.NaN);
    });
  }
  const hasClipped = process.metrics.optimizers.get(optimizer)?.hasClipped;
  const whole = new Series();
  for (const [step, each] of norms) {
    // On a step that is clipped, every rank records the same norm, which is already the whole.
    const isShared = hasClipped && each.every((it) => it === each[0]);
    const combined = Math.sqrt(each.reduce((sum, it) => sum + it ** 2, 0));
    if (each.length === shards.count) whole.add(step, isShared ? each[0] : combined);
  }
  return whole;
}
