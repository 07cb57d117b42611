// The share of a run's time that went into steps that were kept.
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import type { Incident, Loss } from "./incident";

export interface Goodput {
  /** From 0 to 1. */
  fraction: number;
  /** From the first step to the last, or to the end of the last incident or pause. */
  seconds: number;
  /** The rest of that time. With torchft, each is the mean over the replicas. */
  downSeconds: number;
  /** Stopped in the debugger, or waiting for one to attach. */
  pausedSeconds: number;
  redoneSeconds: number;
  /** Steps that no checkpoint holds, of a job that died and has not come back. */
  unsavedSeconds: number;
  waitingSeconds: number;
  /** Steps that wrote NaN or Inf into the weights, or ran on such weights. */
  nonFiniteSeconds: number;
}

/** Where losses overlap, the time counts once, for the first of these. */
const REASONS = ["down", "paused", "redone", "nonFinite", "unsaved", "waiting"] as const;

/** Undefined until there are two steps to measure between. */
export function goodputOf(
  replicas: Attempt[][],
  incidents: Incident[],
  clock: RunClock,
): Goodput | undefined {
  const losses = [
    ...incidents.flatMap((incident) => incident.losses),
    ...replicas.flat().flatMap((attempt) => pausesOf(attempt, clock)),
    ...replicas.flat().flatMap(({ processes }) => {
      // Ranks share their weights, so one of them tells.
      const process = processes.find(({ metrics }) => metrics.table.nonFinite.size > 0);
      return process ? nonFiniteStretches(process, clock).filter(({ isLost }) => isLost) : [];
    }),
  ];
  let [start, end] = [Infinity, losses.reduce((latest, { to }) => Math.max(latest, to), -Infinity)];
  const trained = replicas.map((attempts) => attempts.flatMap(({ processes }) => processes));
  for (const process of trained.flat()) {
    const { times } = process.metrics.table;
    if (times.length === 0) continue;
    start = Math.min(start, clock.at(process, times[0] as number));
    end = Math.max(end, clock.at(process, times.at(-1) as number));
  }
  if (!(end > start)) return undefined;

  const count = trained.filter((it) => it.some(({ metrics }) => metrics.table.length > 0)).length;
  const lost = { down: 0, paused: 0, redone: 0, nonFinite: 0, unsaved: 0, waiting: 0 };
  for (const ofReplica of groupBy(losses, ({ process }) => process.replica)) {
    for (const [reason, seconds] of secondsLost(ofReplica, start)) lost[reason] += seconds / count;
  }
  const seconds = end - start;
  const total = REASONS.reduce((sum, reason) => sum + lost[reason], 0);
  return {
    fraction: Math.max(0, 1 - total / seconds),
    seconds,
    downSeconds: lost.down,
    pausedSeconds: lost.paused,
    redoneSeconds: lost.redone,
    unsavedSeconds: lost.unsaved,
    waitingSeconds: lost.waiting,
    nonFiniteSeconds: lost.nonFinite,
  };
}

/** The stretches in which any rank was stopped. The others wait for it, so it stops them all. */
function pausesOf({ processes }: Attempt, clock: RunClock): Loss[] {
  const holds = processes.flatMap((process) =>
    process.holds.map(
      ({ stop, until = process.latestTime }): Loss => ({
        process,
        reason: "paused",
        from: clock.at(process, stop.time),
        to: clock.at(process, until),
      }),
    ),
  );
  const pauses: Loss[] = [];
  for (const hold of holds.sort((a, b) => a.from - b.from)) {
    const last = pauses.at(-1);
    if (last && hold.from <= last.to) last.to = Math.max(last.to, hold.to);
    else pauses.push(hold);
  }
  return pauses;
}

/**
 * The stretches of steps that were not finite. One that a loss scaler skipped and came out of left
 * the weights sound, and is not `isLost`.
 */
export function nonFiniteStretches(
  process: ProcessState,
  clock: RunClock,
): (Loss & { isLost: boolean })[] {
  const { nonFinite, skipped, times } = process.metrics.table;
  return [...nonFinite].flatMap((first) => {
    if (nonFinite.has(first - 1)) return [];
    let [end, wasWritten] = [first, false];
    for (; nonFinite.has(end); end++) wasWritten ||= !skipped.has(end);
    const neverEnds = end === times.length && end - first > 1;
    // A row's time is that of its update, so its step began at the row before.
    const [from, to] = [times[Math.max(0, first - 1)], times[end - 1]] as [number, number];
    return {
      process,
      reason: "nonFinite",
      isLost: wasWritten || neverEnds,
      from: clock.at(process, from),
      to: clock.at(process, to),
    };
  });
}

/** A sweep over the ends of the losses, which gives each stretch between two to one reason. */
function* secondsLost(losses: Loss[], start: number): Generator<[Loss["reason"], number]> {
  const edges = losses
    .flatMap((loss) => [loss.from, loss.to].map((time) => ({ loss, time: Math.max(start, time) })))
    .sort((a, b) => a.time - b.time);
  const open = new Set<Loss>();
  let since = start;
  for (const { loss, time } of edges) {
    const [first] = [...open].sort((a, b) => REASONS.indexOf(a.reason) - REASONS.indexOf(b.reason));
    if (first) yield [first.reason, (time - since) * (first.share ?? 1)];
    if (!open.delete(loss)) open.add(loss);
    since = time;
  }
}
