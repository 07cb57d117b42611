// Incidents in which no process ended: rollbacks, and replicas that fell behind.
import type { EventOf } from "../../protocol/events";
import { checkpointName, describeLane } from "../describe";
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import { errorSince, type Incident, incidentFrom } from "./incident";
import { downUntil, goodStepStage, transferStage, verificationOf } from "./recovery";

interface Restored {
  process: ProcessState;
  restore: EventOf<"restore">;
}

export function setbacksOf({ processes }: Attempt, clock: RunClock): Incident[] {
  const keyed = processes.flatMap((process) => {
    const seen = new Map<string, number>();
    return process.restores.map((restore) => {
      const jump = `${restore.source} ${restore.from} ${restore.step}`;
      seen.set(jump, (seen.get(jump) ?? 0) + 1);
      return { process, restore, key: `${jump} ${seen.get(jump)}` };
    });
  });
  // Every rank makes the same jump, and the lowest stands for them all.
  return groupBy(keyed, ({ key }) => key).flatMap(
    ([first]) => setback(first as Restored, processes, clock) ?? [],
  );
}

function setback(
  { process, restore }: Restored,
  peers: ProcessState[],
  clock: RunClock,
): Incident | undefined {
  const { from, step, source, path, file, line } = restore;
  if (from === undefined || step === undefined) return undefined;
  const isHeal = source === "peer";
  if (isHeal ? step <= from : step >= from) return undefined;
  const finding = isHeal ? undefined : errorSince(peers, step);
  // A search for the learning rate, or the next fold, also goes back to the initial weights.
  if (step === 0 && !finding) return undefined;

  const { table } = process.metrics;
  // The clock has whole milliseconds, and the first step after it may share one with the restore.
  const resumedAt = table.rowAt(restore.time);
  const lastStepAt = Math.min(table.times[resumedAt - 1] ?? Infinity, restore.loadedAt);
  const time = clock.at(process, lastStepAt);
  const refusal = process.failedCommits.findLast(
    (it) => it.step === from && it.time <= restore.time,
  );
  const why = refusal
    ? `could not commit step ${from}${refusal.error ? ` (${refusal.error})` : ""}`
    : "dropped out of the quorum";
  const cause = isHeal
    ? `${describeLane(process)} ${why}, and fell behind`
    : `the script went back to step ${step}${path ? `, from ${checkpointName(path)}` : ""}`;
  const kind = isHeal ? "dropped" : "rollback";
  const onset = incidentFrom({ kind, process, step: from, cause, time, file, line });

  const good = table.firstGoodStep(restore.time);
  const goodAt = clock.at(process, good?.time ?? process.latestTime);
  const incident = downUntil(onset, goodAt);
  incident.stages.push(transferStage(process, restore, clock));
  if (good) incident.stages.push(goodStepStage(good.step, goodAt));
  const began = isHeal ? undefined : table.beganAt(step, restore.time);
  if (began !== undefined) {
    incident.losses.push({ process, reason: "redone", from: clock.at(process, began), to: time });
  }
  return {
    ...incident,
    recovered: good !== undefined,
    lostSteps: Math.max(0, from - step),
    finding,
    verification: verificationOf(peers, step),
  };
}
