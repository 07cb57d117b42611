// One spike is one finding, although each rank sees it in its own way.
import type { Finding } from "../protocol/finding";
import type { Sighting } from "./causes";

/** One rank's bad batch reaches the others' losses some steps later, through the weights. */
const STEPS_APART = 16;
/** The most telling comes last. One rank's batch may be what changed every rank's weights. */
const CAUSES = ["weights", "batch", "precision"];

export function isSpike({ kind }: Finding): boolean {
  return kind === "loss-spike";
}

/** The sightings of each spike, with the one that explains it best first. */
export function groupSpikes(sightings: readonly Sighting[]): Sighting[][] {
  const groups: { step: number; byLane: Map<string, Sighting> }[] = [];
  for (const sighting of sightings.toSorted((a, b) => stepOf(a) - stepOf(b))) {
    const [step, { lane }] = [stepOf(sighting), sighting.process];
    const group = groups.findLast((it) => step - it.step <= STEPS_APART && !it.byLane.has(lane));
    if (group) group.byLane.set(lane, sighting);
    else groups.push({ step, byLane: new Map([[lane, sighting]]) });
  }
  const weight = ({ finding }: Sighting) => CAUSES.indexOf(finding.cause ?? "");
  return groups.map(({ byLane }) =>
    [...byLane.values()].sort(
      (a, b) => weight(b) - weight(a) || stepOf(a) - stepOf(b) || a.process.rank - b.process.rank,
    ),
  );
}

/** The first sighting's finding, with what only other ranks know: the outcome and the checkpoint. */
export function joinSpike(group: readonly Sighting[]): Finding {
  const { finding } = group[0] as Sighting;
  const lasting = group.find((it) => it.finding.severity === "warning");
  const { checkpoint } = group.find((it) => it.finding.checkpoint)?.finding ?? {};
  const consequences = [...finding.consequences];
  if (lasting && finding.severity === "info") {
    consequences.push(`The loss of rank ${lasting.process.rank} has not recovered.`);
  }
  if (checkpoint && !finding.checkpoint) {
    consequences.push(`The last checkpoint before it is ${checkpoint}.`);
  }
  return {
    ...finding,
    severity: lasting ? "warning" : finding.severity,
    checkpoint: finding.checkpoint ?? checkpoint,
    consequences,
  };
}

function stepOf({ finding }: Sighting): number {
  return finding.step ?? 0;
}
