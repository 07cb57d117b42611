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

  const own = process.metrics.optimizers.get(optimizer);
  const leftOut = byStep(mates, optimizer, "leftOutGradNorm");
  const hasLeftOut = leftOut.size > 0;
  const whole = new Series();
  for (const [step, each] of byStep(mates, optimizer, "gradNorm")) {
    const rest = leftOut.get(step) ?? [];
    // On a step that is clipped, every rank records the same norm, which is already the whole.
    const isShared = own?.firstClipped && each.every((it) => it === each[0]);
    // A long run's series are thinned apart, so such a step may have lost some of its rest.
    const hasRest = !(isShared && hasLeftOut) || rest.length === shards.count;
    if (each.length < shards.count || !hasRest) continue;
    const parts = [...(isShared ? each.slice(0, 1) : each), ...rest];
    whole.add(step, Math.sqrt(parts.reduce((sum, it) => sum + it ** 2, 0)));
  }
  return whole;
}

/** Whether the ranks clip by different norms, as torch's function makes them do under FSDP1. */
export function clipsAlone(process: ProcessState, processes: readonly ProcessState[]): boolean {
  const mates = currentRanks(processes).filter(({ replica }) => replica === process.replica);
  return [...process.metrics.optimizers].some(([optimizer, { firstClipped: own }]) =>
    mates.some(({ metrics }) => {
      const other = metrics.optimizers.get(optimizer)?.firstClipped;
      const isSame = Object.is(own?.unclippedGradNorm, other?.unclippedGradNorm);
      return own?.step === other?.step && !isSame;
    }),
  );
}

function byStep(
  processes: readonly ProcessState[],
  optimizer: number,
  metric: "gradNorm" | "leftOutGradNorm",
): Map<number, number[]> {
  const norms = new Map<number, number[]>();
  for (const { metrics } of processes) {
    const line = metrics.optimizers.get(optimizer)?.[metric].thinned(Infinity);
    line?.steps.forEach((step, index) => {
      if (line.steps[index + 1] === step) return; // a step that was made twice
      if (!norms.has(step)) norms.set(step, []);
      norms.get(step)?.push(line.values[index] ?? Number.NaN);
    });
  }
  return norms;
}
