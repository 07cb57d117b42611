// What went wrong with a job, how it recovered and what that cost. Times are on the run's clock.
import type { ProcessState } from "../process";

export type IncidentKind =
  | "exception"
  | "out-of-memory"
  | "exit"
  | "crash"
  | "signal"
  | "killed"
  | "hang"
  | "straggler"
  | "rollback"
  | "dropped"
  | "supervision";

export interface Place {
  file?: string;
  line?: number;
}

export interface Stage extends Place {
  stage: "cause" | "detection" | "restart" | "transfer" | "goodStep";
  time: number;
  text: string;
  /** A checkpoint. */
  path?: string;
}

/** Time that was of no use to the replica of `process`. */
export interface Loss {
  process: ProcessState;
  reason: "down" | "paused" | "redone" | "unsaved" | "nonFinite" | "waiting";
  from: number;
  to: number;
  /** The part of that time, where it was lost a little on each step. */
  share?: number;
}

export interface FindingLink {
  process: ProcessState;
  id: number;
}

export interface Verification {
  outcome: "same" | "differs" | "unverified";
  message: string;
  finding?: FindingLink;
}

export interface Incident extends Place {
  kind: IncidentKind;
  /** The one that failed first. */
  process: ProcessState;
  rank: number;
  /** The first step that it did not finish. */
  step: number;
  phase?: string;
  cause: string;
  /** Whether training went on. `verification` says whether it went on from the right state. */
  recovered: boolean;
  /** Finished steps that had to be done again. Null if nothing tells which step was loaded. */
  lostSteps: number | null;
  downtimeSeconds: number;
  /** Of a job that has not recovered: the finished steps that no checkpoint holds. */
  unsavedSteps?: number;
  time: number;
  stages: Stage[];
  /** What it did to the other ranks, a sentence each. */
  consequences: string[];
  losses: Loss[];
  /** The numerical fault that came just before it. */
  finding?: FindingLink;
  verification?: Verification;
}

/** Where and why an incident began, without what followed. */
export interface Onset extends Place {
  kind: IncidentKind;
  process: ProcessState;
  step: number;
  phase?: string;
  cause: string;
  time: number;
}

/** An incident of which nothing is known but its onset. */
export function incidentFrom(onset: Onset): Incident {
  const { process, cause, time, file, line } = onset;
  return {
    ...onset,
    rank: process.rank,
    recovered: false,
    lostSteps: 0,
    downtimeSeconds: 0,
    stages: [{ stage: "cause", time, text: cause, file, line }],
    consequences: [],
    losses: [],
  };
}

/** The earliest error among `processes` that was still being seen on `step` or later. */
export function errorSince(
  processes: readonly ProcessState[],
  step: number,
): FindingLink | undefined {
  const [first] = processes
    .flatMap((process) => [...process.findings.values()].map((seen) => ({ ...seen, process })))
    .filter(({ finding: it }) => it.severity === "error" && (it.lastStep ?? it.step ?? -1) >= step)
    .filter(({ finding }) => finding.fromRank === undefined)
    .sort((a, b) => (a.finding.step ?? 0) - (b.finding.step ?? 0) || a.time - b.time);
  return first && { process: first.process, id: first.finding.id };
}

/** The incidents that ended or still hold up the job, oldest first. A straggler only slows it. */
export function openFailures(incidents: readonly Incident[]): Incident[] {
  return incidents.filter(
    ({ kind, recovered }) => !recovered && kind !== "straggler" && kind !== "rollback",
  );
}
