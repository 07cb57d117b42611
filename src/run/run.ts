// Questions about a whole run: every rank, and every restart of each.
import type { EventOf } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { ProcessState } from "./process";

/**
 * "killed" is gone without an `end` event. "silent" has written nothing lately, and runs where we
 * cannot ask after it.
 */
export type Status = "live" | "stopped" | "finished" | "killed" | "silent";

export function isRunning(status: Status): boolean {
  return status === "live" || status === "stopped";
}

/** A run is in the first of these that any of its ranks is in. */
const PRECEDENCE: readonly Status[] = ["stopped", "live", "silent", "killed", "finished"];

export function overallStatus(statuses: readonly Status[]): Status {
  return PRECEDENCE.find((status) => statuses.includes(status)) ?? "silent";
}

export interface RunFinding {
  finding: Finding;
  process: ProcessState;
}

/** In the order they happened. */
export function findingsOf(processes: readonly ProcessState[]): RunFinding[] {
  return processes
    .flatMap((process) => [...process.findings.values()].map((seen) => ({ ...seen, process })))
    .sort((a, b) => a.time - b.time || (a.finding.step ?? 0) - (b.finding.step ?? 0))
    .map(({ finding, process }) => ({ finding, process }));
}

export function isError({ finding }: RunFinding): boolean {
  return finding.severity === "error";
}

/** Errors, then warnings, then notes, each in the order they happened. */
export function gravestFirst(processes: readonly ProcessState[]): RunFinding[] {
  const found = findingsOf(processes);
  return ["error", "warning", "info"].flatMap((severity) =>
    found.filter(({ finding }) => finding.severity === severity),
  );
}

/** Errors and warnings. */
export function isFault({ finding }: RunFinding): boolean {
  return finding.severity !== "info";
}

/** Whether the trainer went past this finding without a stop, as it does for a silent fault. */
export function passedWithoutStop({ finding, process }: RunFinding): boolean {
  if (process.heldFor.has(finding.id)) return false;
  // A bad update is found, and stopped for, on the step after it.
  return process.end !== undefined || (process.metrics.latestStep ?? 0) > (finding.step ?? 0) + 1;
}

/** The newest process of each rank, in rank order. */
export function currentRanks(processes: readonly ProcessState[]): ProcessState[] {
  const oldestFirst = processes.toSorted((a, b) => startTime(a) - startTime(b));
  const newest = new Map(oldestFirst.map((process) => [process.rank, process]));
  return [...newest.values()].sort((a, b) => a.rank - b.rank);
}

/** The rank to show when there is room for one: where the fault is, or else the lowest. */
export function leadingRank(processes: readonly ProcessState[]): ProcessState | undefined {
  const ranks = currentRanks(processes);
  return (
    ranks.find((process) => process.stopFinding) ??
    findingsOf(ranks).find(isError)?.process ??
    ranks[0]
  );
}

/** Unix seconds. */
export function startTime(process: ProcessState): number {
  return process.start?.time ?? process.latestTime;
}

/** The last save to each path, oldest first. */
export function savedCheckpoints(processes: readonly ProcessState[]): EventOf<"checkpoint">[] {
  const byTime = (a: { time: number }, b: { time: number }) => a.time - b.time;
  const saves = processes
    .flatMap((process) => process.checkpoints.filter(({ action }) => action === "save"))
    .sort(byTime);
  return [...new Map(saves.map((save) => [save.path, save])).values()].sort(byTime);
}

export interface Gap {
  part: string;
  message: string;
  ranks: number[];
}

/** Each gap once, however many ranks report it. */
export function gapsOf(processes: readonly ProcessState[]): Gap[] {
  const gaps = new Map<string, Gap>();
  for (const { rank, gaps: reported } of processes) {
    for (const { part, message } of reported) {
      const gap = gaps.get(message) ?? { part, message, ranks: [] };
      if (!gap.ranks.includes(rank)) gap.ranks.push(rank);
      gaps.set(message, gap);
    }
  }
  return [...gaps.values()];
}
