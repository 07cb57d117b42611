// Numbers the steps of a run that resumed from a state with no step in it, such as bare weights.
import { ABSENT } from "./full-record";
import type { Lane, Side } from "./side";

function hasUnnumberedResume({ attempts }: Lane): boolean {
  return attempts.some(({ restores }) => restores.some(({ step }) => step === undefined));
}

/** Counts its steps from the one step of `other` that has its first loss and gradient norm. */
export function linedUp(side: Side, other: Side): Side {
  const [own, theirs] = [side, other].map(({ lanes }) => [...lanes.values()][0]);
  const [ours, all] = [own, theirs].map((lane) => lane?.record.optimizers.get(0));
  if (!own || !ours || !all || ours.step[0] !== 0 || !hasUnnumberedResume(own)) return side;
  const [loss, norm] = [ours.loss[0], ours.gradNorm[0]];
  const same = all.step.filter((_, row) => all.loss[row] === loss && all.gradNorm[row] === norm);
  const [from] = same;
  if (loss === ABSENT || same.length > 1 || !from) return side;
  const lanes = [...side.lanes].map(([key, lane]): [string, Lane] => [
    key,
    { ...lane, record: lane.record.shifted(from), linedUpAt: from },
  ]);
  return { ...side, lanes: new Map(lanes) };
}
