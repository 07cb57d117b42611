// The words for an incident, the same in the terminal, the editor and the exported report.
import { counted, formatShare } from "../../protocol/format";
import { describeLane, joinParts } from "../describe";
import { formatDuration } from "../duration";
import type { Goodput } from "./goodput";
import type { Incident, IncidentKind, Stage } from "./incident";

const KINDS: Record<IncidentKind, string> = {
  exception: "exception",
  "out-of-memory": "out of memory",
  exit: "exit",
  crash: "crash",
  signal: "signal",
  killed: "killed",
  hang: "hang",
  straggler: "straggler",
  rollback: "rollback",
  dropped: "dropped out",
  supervision: "actor failure",
};

export const STAGE_NAMES: Record<Stage["stage"], string> = {
  cause: "cause",
  detection: "detection",
  restart: "restart",
  transfer: "state transfer",
  goodStep: "first good step",
};

const PHASES: Record<string, string> = { start: "start-up", between: "between steps" };

export function describePhase(phase: string): string {
  return Object.hasOwn(PHASES, phase) ? (PHASES[phase] as string) : phase;
}

/** "killed · rank 1 · step 14 · backward". */
export function describeIncident({ kind, process, rank, step, phase }: Incident): string {
  if (kind === "supervision") return `${KINDS[kind]} · rank ${rank}`;
  const lane = rank === process.rank ? describeLane(process) : `rank ${rank}`;
  return joinParts([KINDS[kind], lane, `step ${step}`, phase && describePhase(phase)]);
}

/** "recovered · 4 steps lost · down for 6.1 s". */
export function describeOutcome(incident: Incident): string {
  const { kind, recovered, lostSteps, downtimeSeconds, unsavedSteps, verification } = incident;
  if (kind === "straggler")
    return joinParts([recovered ? "over" : "going on", `cost ${formatDuration(downtimeSeconds)}`]);
  if (kind === "supervision")
    return recovered ? "the controller went on to its end" : "not recovered";
  if (!recovered) {
    return joinParts([
      "not recovered",
      unsavedSteps && `${counted(unsavedSteps, "step")} in no checkpoint`,
    ]);
  }
  return joinParts([
    verification?.outcome === "differs" ? "went on from a wrong state" : "recovered",
    lostSteps === null ? "lost steps unknown" : `${counted(lostSteps, "step")} lost`,
    `down for ${formatDuration(downtimeSeconds)}`,
  ]);
}

/** What it did to the other ranks, without what one of its stages says already. */
export function describeConsequences({ consequences, stages }: Incident): string[] {
  return consequences
    .filter((text) => !stages.some((stage) => stage.text === text))
    .map((text) => `As a result, ${text}`);
}

/** "Goodput 71.4% of 21 s: 5.2 s down, 0.8 s on steps done again". */
export function describeGoodput(goodput: Goodput): string {
  const { fraction, seconds } = goodput;
  const parts = [
    [goodput.downSeconds, "down"],
    [goodput.pausedSeconds, "paused in the debugger"],
    [goodput.redoneSeconds, "on steps done again"],
    [goodput.unsavedSeconds, "on steps in no checkpoint"],
    [goodput.nonFiniteSeconds, "on steps with NaN or Inf"],
    [goodput.waitingSeconds, "waiting"],
  ] as const;
  const losses = parts.flatMap(([lost, why]) => (lost > 0 ? `${formatDuration(lost)} ${why}` : []));
  const share = `Goodput ${formatShare(fraction)} of ${formatDuration(seconds)}`;
  return losses.length > 0 ? `${share}: ${losses.join(", ")}` : share;
}
