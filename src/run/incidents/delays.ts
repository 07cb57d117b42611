// Ranks that keep the others waiting: once for long, or a little on every step.
import { counted } from "../../protocol/format";
import { describeLane } from "../describe";
import { formatDuration } from "../duration";
import type { ProcessState } from "../process";
import { type Attempt, groupBy, type RunClock } from "./attempts";
import { openStallOf } from "./fate";
import { HANG_SECONDS } from "./first-cause";
import { type Incident, incidentFrom } from "./incident";
import { compareLag, isInStep, type Standing, waitsFor } from "./laggard";
import { type Delay, STEPS_APART, steadyDelays } from "./steady-delays";

const LEAST_WAIT_SECONDS = 3;
/** With no rank waiting for it, only a stall inside a step is a hang, and only one this long. */
const LONE_HANG_SECONDS = 300;

interface Stalled extends Standing {
  phase: string;
  from: number;
  to: number;
}

export function delaysOf(
  attempts: Attempt[],
  clock: RunClock,
  isRunning: (process: ProcessState) => boolean,
): Incident[] {
  const steady = attempts.flatMap((attempt) => steadyDelays(attempt, clock));
  const sudden = suddenDelays(attempts, clock, isRunning).filter(
    ({ process, step, isOver }) =>
      !isOver ||
      !steady.some((it) => it.process === process && it.step <= step && step <= it.lastStep),
  );
  return groupBy([...steady, ...sudden], ({ process }) => process)
    .flatMap((delays) => joined(delays.sort((a, b) => a.from - b.from)))
    .map(asIncident);
}

function suddenDelays(
  attempts: Attempt[],
  clock: RunClock,
  isRunning: (process: ProcessState) => boolean,
): Delay[] {
  const attemptOf = new Map(attempts.flatMap((it) => it.processes.map((process) => [process, it])));
  const stalls = [...attemptOf.keys()]
    .flatMap((process) => stallsOf(process, clock))
    .sort((a, b) => a.from - b.from);

  return overlapping(stalls).flatMap((episode) => {
    const [{ process: member }] = episode as [Stalled];
    const frozen = frozenDuring(episode, attemptOf.get(member) as Attempt, clock, isRunning);
    const standing = [...episode, ...frozen].sort(compareLag);
    const [laggard, ...others] = standing as [Stalled, ...Stalled[]];
    const { process, step, phase, stall, from } = laggard;
    const isOver = stall?.ended ?? false;
    // A stall that a process died in belongs to its failure.
    if (stall?.excused || (!isOver && !isRunning(process))) return [];
    // While any of its ranks still moves, that may be the one that the rest wait for.
    const still = new Set(standing.map((it) => it.process));
    if (!attemptOf.get(process)?.processes.every((it) => still.has(it))) return [];

    // Ranks that wait between two steps were told to, as at a barrier after an evaluation.
    const waiters = others.filter(
      (it) =>
        it.process !== process && waitsFor(it, laggard) && (isInStep(it.phase) || isInStep(phase)),
    );
    const isLone = waiters.length === 0;
    const last = isLone
      ? laggard.to
      : waiters.reduce((latest, it) => Math.max(latest, it.to), from);
    const to = Math.min(last, isOver ? laggard.to : Infinity);
    const seconds = to - from;
    const isLoneHang = !isOver && isInStep(phase) && seconds >= LONE_HANG_SECONDS;
    if (isLone ? !isLoneHang : seconds < LEAST_WAIT_SECONDS || stall?.waiting) return [];
    const { file, line } = stall ?? {};
    return { process, phase, step, lastStep: step, from, to, seconds, isOver, isLone, file, line };
  });
}

function stallsOf(process: ProcessState, clock: RunClock): Stalled[] {
  return process.stalls.map((reported) => {
    const stall = reported.ended ? reported : (openStallOf(process) ?? reported);
    const { step, phase, time, seconds } = stall;
    const to = clock.at(process, time);
    return { process, step, phase, stall, from: to - seconds, to };
  });
}

/** Runs of stalls that all share a moment. They are given in order of their starts. */
function overlapping(stalls: Stalled[]): Stalled[][] {
  const episodes: Stalled[][] = [];
  let sharedUntil = -Infinity;
  for (const stall of stalls) {
    // One ends a moment after the next begins, when a rank is late on step after step.
    if (stall.from + 1 < sharedUntil) {
      episodes.at(-1)?.push(stall);
      sharedUntil = Math.min(sharedUntil, stall.to);
    } else {
      episodes.push([stall]);
      sharedUntil = stall.to;
    }
  }
  return episodes;
}

/** Processes whose pulse has stopped, and which therefore cannot report their own stall. */
function frozenDuring(
  episode: Stalled[],
  attempt: Attempt,
  clock: RunClock,
  isRunning: (process: ProcessState) => boolean,
): Stalled[] {
  if (episode.some(({ stall }) => stall?.ended)) return [];
  const to = episode.reduce((latest, it) => Math.max(latest, it.to), -Infinity);
  const stalled = new Set(episode.map(({ process }) => process));
  return attempt.processes.flatMap((process) => {
    const { pulse } = process;
    const isQuiet = to - clock.lastHeard(process) > HANG_SECONDS;
    const isAside = pulse?.phase === "checkpoint" || pulse?.phase === "evaluation";
    if (!pulse || !isQuiet || isAside || stalled.has(process) || !isRunning(process)) return [];
    return {
      process,
      step: pulse.step,
      phase: pulse.phase,
      from: clock.at(process, pulse.since),
      to,
    };
  });
}

function joined(delays: Delay[]): Delay[] {
  const runs: Delay[] = [];
  for (const delay of delays) {
    const open = runs.at(-1);
    const isNear = open && Math.abs(delay.step - open.lastStep) <= 2 * STEPS_APART;
    if (!open || !isNear || open.phase !== delay.phase || !delay.isOver) {
      runs.push({ ...delay });
      continue;
    }
    const steps = delay.lastStep - delay.step + 1;
    const newSteps = Math.max(0, Math.min(steps, delay.lastStep - open.lastStep));
    open.seconds += (delay.seconds * newSteps) / steps;
    open.lastStep = Math.max(open.lastStep, delay.lastStep);
    open.to = Math.max(open.to, delay.to);
  }
  return runs;
}

function asIncident(delay: Delay): Incident {
  const { process, phase, step, lastStep, from, to, seconds, isOver, isLone, file, line } = delay;
  const [lane, duration] = [describeLane(process), formatDuration(seconds)];
  const over = lastStep > step ? ` over ${counted(lastStep - step + 1, "step")}` : "";
  const cause = isOver
    ? `${lane} kept the other ranks waiting for ${duration}${over}`
    : `${lane} has stood still for ${duration}${isLone ? "" : ", and the other ranks wait for it"}`;
  const kind = !isOver && seconds >= HANG_SECONDS ? "hang" : "straggler";
  return {
    ...incidentFrom({ kind, process, step, phase, cause, time: from, file, line }),
    recovered: isOver,
    downtimeSeconds: seconds,
    losses: [{ process, reason: "waiting", from, to, share: Math.min(1, seconds / (to - from)) }],
  };
}
