// What the probe did not watch in a run, so that silence is never taken for health.
import type { EventOf } from "../protocol/events";
import { counted } from "../protocol/format";
import type { ProcessState } from "./process";
import { isRunning, type Status, trainers } from "./run";

export interface Gap {
  part: string;
  message: string;
  /** The first step that it concerns. */
  step?: number;
  /** Whole steps ran unchecked. Otherwise only a part of them is missing. */
  unwatched: boolean;
  ranks: number[];
}

export interface Coverage {
  /**
   * How many of the steps were checked. "pending" is a live run that has not taken one yet. A gap
   * in a part of each step, such as its layer ranges, still counts as "all".
   */
  watched: "all" | "some" | "none" | "pending";
  /** Why steps were not checked, a sentence or two each. Empty for "all". */
  reasons: string[];
  /** The gaps that leave every step checked. */
  lesser: string[];
}

/** The part that the probe names when it turns itself off altogether. */
const EVERYTHING = "everything";

/** Each gap once, however many ranks report it. */
export function gapsOf(processes: readonly ProcessState[]): Gap[] {
  const gaps = new Map<string, Gap>();
  for (const { rank, gaps: reported } of processes) {
    for (const event of reported.values()) {
      const { part, message, step } = event;
      const gap = gaps.get(message) ?? { part, message, step, unwatched: false, ranks: [] };
      gap.unwatched ||= skipsSteps(event);
      if (!gap.ranks.includes(rank)) gap.ranks.push(rank);
      gaps.set(message, gap);
    }
  }
  return [...gaps.values()];
}

export function coverageOf(
  processes: readonly ProcessState[],
  statusOf: (process: ProcessState) => Status,
): Coverage {
  const gaps = gapsOf(processes);
  const hasRanks = trainers(processes).some(({ worldSize }) => worldSize > 1);
  const reasons = gaps
    .filter(({ unwatched }) => unwatched)
    .map(({ message, ranks }) => (hasRanks ? `${message} (${describeRanks(ranks)})` : message));
  const lesser = gaps.filter(({ unwatched }) => !unwatched).map(({ message }) => message);
  if (processes.some(wasWatched)) {
    return { watched: reasons.length > 0 ? "some" : "all", reasons, lesser };
  }
  if (reasons.length > 0) return { watched: "none", reasons, lesser };
  if (processes.some((it) => isRunning(statusOf(it)))) {
    return { watched: "pending", reasons: ["It has not taken an optimizer step yet."], lesser };
  }
  const wasCutShort = processes.some((it) => it.failure || statusOf(it) === "killed");
  const reason = wasCutShort
    ? "It ended before its first optimizer step."
    : "Its record has no optimizer step.";
  return { watched: "none", reasons: [reason], lesser };
}

/** A heading for a run that was not watched in full. */
export function describeCoverage({ watched }: Coverage): string | undefined {
  return {
    all: undefined,
    some: "Some steps were not watched",
    none: "Nothing was watched",
    pending: "Nothing has been watched yet",
  }[watched];
}

export function hasUnwatchedSteps({ gaps }: ProcessState): boolean {
  return [...gaps.values()].some(skipsSteps);
}

function skipsSteps({ unwatched, part }: EventOf<"gap">): boolean {
  return unwatched === true || part === EVERYTHING;
}

/** A step can be counted without being checked, as inside a CUDA graph. */
function wasWatched({ metrics, gaps }: ProcessState): boolean {
  const [first] = metrics.table.steps;
  if (first === undefined) return false;
  const isFromStart = (gap: EventOf<"gap">) => skipsSteps(gap) && (gap.step ?? Infinity) <= first;
  const fromStart = [...gaps.values()].filter(isFromStart);
  if (fromStart.some(({ part }) => part === EVERYTHING)) return false;
  return metrics.hasMeasures || fromStart.length === 0;
}

function describeRanks(ranks: number[]): string {
  if (ranks.length > 4) return counted(ranks.length, "rank");
  return `${ranks.length > 1 ? "ranks" : "rank"} ${ranks.toSorted((a, b) => a - b).join(", ")}`;
}
