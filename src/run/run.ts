// Questions about a whole run: every rank, and every restart of each.
import type { EventOf } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { causesOf } from "./causes";
import { headroomBits } from "./headroom";
import type { ProcessState } from "./process";
import { LARGE_JOB_RANKS } from "./record";

/**
 * "killed" is gone without an `end` event. "silent" has written nothing lately, and runs where we
 * cannot ask after it.
 */
export type Status = "live" | "stopped" | "finished" | "killed" | "silent";

export function isRunning(status: Status): boolean {
  return status === "live" || status === "stopped";
}

/** With more headroom than this, a factor of 16, a layer is in no danger. */
export const TIGHT_BITS = 4;

/** A run is in the first of these that any of its ranks is in. */
const PRECEDENCE: readonly Status[] = ["stopped", "live", "silent", "killed", "finished"];

export function overallStatus(statuses: readonly Status[]): Status {
  return PRECEDENCE.find((status) => statuses.includes(status)) ?? "silent";
}

export interface RunFinding {
  finding: Finding;
  process: ProcessState;
  /** Every rank that has this fault. `process` is the one that had it first. */
  ranks?: number[];
}

/** One for each cause, in the order they happened. */
export function findingsOf(processes: readonly ProcessState[]): RunFinding[] {
  const sightings = processes
    .flatMap((process) => [...process.findings.values()].map((seen) => ({ ...seen, process })))
    .sort((a, b) => a.time - b.time || (a.finding.step ?? 0) - (b.finding.step ?? 0));
  return causesOf(sightings);
}

/** The gravest error or warning that began in this process. */
export function ownFault(process: ProcessState): Finding | undefined {
  return gravestFirst([process])
    .filter(isFault)
    .find(({ finding }) => finding.fromRank === undefined)?.finding;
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

/** Without the parents that only started workers. Those call themselves rank 0, and are none. */
export function trainers(processes: readonly ProcessState[]): ProcessState[] {
  const parents = new Set(processes.map(({ start }) => start?.parent));
  return processes.filter(
    ({ id, metrics }) => !parents.has(id) || metrics.latestStep !== undefined,
  );
}

export function isLauncher(process: ProcessState, processes: readonly ProcessState[]): boolean {
  const hasWorkers = processes.some(({ start }) => start?.parent === process.id);
  return hasWorkers && process.metrics.latestStep === undefined;
}

/** The newest process of each rank of each replica, in order. */
export function currentRanks(processes: readonly ProcessState[]): ProcessState[] {
  const oldestFirst = trainers(processes).sort((a, b) => startTime(a) - startTime(b));
  const newest = new Map(oldestFirst.map((process) => [process.lane, process]));
  // Comparing names loads ICU, which most runs can do without.
  const byName = (a = "", b = "") => (a === b ? 0 : a.localeCompare(b, "en", { numeric: true }));
  return [...newest.values()].sort((a, b) => byName(a.replica, b.replica) || a.rank - b.rank);
}

/**
 * The worst rank, to show when there is room for one: where a fault began, or else the one nearest
 * to overflow if any is near, or else the lowest.
 */
export function leadingRank(processes: readonly ProcessState[]): ProcessState | undefined {
  const ranks = currentRanks(processes);
  if (ranks.length < 2) return ranks[0];
  return (
    ranks.find(({ stopFinding }) => stopFinding && stopFinding.fromRank === undefined) ??
    gravestFirst(ranks).find(isFault)?.process ??
    // In a large job, reading every rank's layers would take seconds.
    (ranks.length > LARGE_JOB_RANKS ? ranks[0] : undefined) ??
    ranks.reduce((worst, rank) => (tightness(rank) < tightness(worst) ? rank : worst))
  );
}

const tightnesses = new WeakMap<EventOf<"layers">, number>();

/** Whole bits of headroom, or the view would jump between ranks on every audit. */
function tightness({ measures }: ProcessState): number {
  const bits = [...measures.values()].map((event) => {
    const least =
      tightnesses.get(event) ??
      event.layers
        .flatMap(({ outputs }) => outputs)
        .reduce((least, output) => Math.min(least, headroomBits(output) ?? least), TIGHT_BITS);
    tightnesses.set(event, least);
    return least;
  });
  return Math.floor(Math.min(TIGHT_BITS, ...bits));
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
