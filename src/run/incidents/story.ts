// A run's incidents and its goodput, from the records of all its processes.
import { counted } from "../../protocol/format";
import { describeLane } from "../describe";
import type { ProcessState } from "../process";
import { isRunning, type Status, trainers } from "../run";
import { type Attempt, attemptsOf, type RunClock } from "./attempts";
import { delaysOf } from "./delays";
import { fateOf, signalled } from "./fate";
import { failureOf } from "./first-cause";
import { type Goodput, goodputOf } from "./goodput";
import type { Incident } from "./incident";
import { unsavedLosses, withRecovery } from "./recovery";
import { setbacksOf } from "./setbacks";
import { controllersAmong, dismissedBy, supervised } from "./supervision";

export interface Story {
  /** In the order they happened. */
  incidents: Incident[];
  goodput?: Goodput;
  replicas: Attempt[][];
  controllers: ProcessState[];
  clock: RunClock;
}

/** How long after a failure torchft's report of one is taken to be about it. */
const NOTICE_SECONDS = 120;

type StatusOf = (process: ProcessState) => Status;

export function storyOf(processes: readonly ProcessState[], statusOf: StatusOf): Story {
  const ranks = trainers(processes);
  const controllers = controllersAmong(ranks);
  const { replicas, clock } = attemptsOf(ranks.filter((it) => !controllers.includes(it)));
  const attempts = replicas.flat();
  const end = processes.reduce((latest, it) => Math.max(latest, clock.lastHeard(it)), -Infinity);

  const dismissed = dismissedBy(controllers, ranks, clock);
  // A worker that the editor had not reached yet is interrupted along with its launcher.
  const cancelled = new Set(processes.filter((it) => it.isCancelled).map(({ id }) => id));
  for (const it of ranks) {
    const isYoung = it.metrics.table.length === 0;
    if (isYoung && cancelled.has(it.start?.parent ?? "")) dismissed.add(it);
  }
  const chains = chained(replicas, clock);
  const failures = chains.flatMap((chain) => failuresOf(chain, end, clock, statusOf, dismissed));
  for (const failure of failures) addOtherReplicas(failure, attempts, clock);
  for (const failure of failures) {
    const mayGoOn = failure.kind === "hang" && isRunning(statusOf(failure.process));
    const chain = chains.find((it) => it.some((one) => one.processes.includes(failure.process)));
    if (chain && !mayGoOn) failure.losses.push(...unsavedLosses(failure, chain, clock));
  }
  const setbacks = attempts.flatMap((attempt) => setbacksOf(attempt, clock));
  const hasFailed = ({ process, step }: Incident) =>
    [...failures, ...setbacks].some(
      (it) => it.process === process && it.step === step && ["hang", "dropped"].includes(it.kind),
    );
  const failed = new Set(failures.map(({ process }) => process));
  const isLive = (it: ProcessState) => isRunning(statusOf(it)) && !it.failure && !failed.has(it);
  const delays = delaysOf(attempts, clock, isLive).filter((delay) => !hasFailed(delay));

  const incidents = [
    ...failures,
    ...setbacks,
    ...delays,
    ...supervised(processes, failures, clock),
  ];
  if (failures.length === 0) {
    const unexplained = controllers.filter(({ supervisions }) => supervisions.length === 0);
    for (const controller of unexplained) {
      incidents.push(...failuresOf([{ processes: [controller] }], end, clock, statusOf, new Set()));
    }
  }
  incidents.sort((a, b) => a.time - b.time);
  for (const { stages } of incidents) stages.sort((a, b) => a.time - b.time);
  return {
    incidents,
    goodput: goodputOf(chains, incidents, clock),
    replicas,
    controllers,
    clock,
  };
}

/** A replica with no name of its own comes back under a new one, and is known by its heal. */
function chained(replicas: Attempt[][], clock: RunClock): Attempt[][] {
  const chains: Attempt[][] = [];
  for (const attempts of replicas) {
    const joiner = attempts[0]?.processes[0] as ProcessState;
    const hasHealed = joiner.restores.some(({ source, step }) => source === "peer" && step);
    const vacated = chains.find((chain) =>
      chain
        .at(-1)
        ?.processes.every((it) => fateOf(it, true) && clock.lastHeard(it) < clock.startOf(joiner)),
    );
    if (hasHealed && vacated) vacated.push(...attempts);
    else chains.push([...attempts]);
  }
  return chains;
}

function failuresOf(
  chain: Attempt[],
  end: number,
  clock: RunClock,
  statusOf: StatusOf,
  dismissed: Set<ProcessState>,
): Incident[] {
  const onsets = chain.map((attempt, index) => {
    const successor = chain[index + 1]?.processes[0];
    return failureOf(attempt, clock, (process) => {
      if (dismissed.has(process) || process.isCancelled) return undefined;
      const status = statusOf(process);
      // On another host, only a successor or a pulse that has stopped shows that it is gone.
      const isReplaced = successor && clock.lastHeard(process) < clock.lastHeard(successor) - 2;
      const isGone = status === "killed" || isReplaced || (status === "silent" && process.pulse);
      const signal = process.signals.at(-1);
      // It may have trained on to its next checkpoint. The resume shows that it had not finished.
      const wasCutShort =
        process.end && signal && successor?.restores.length && successor.metrics.table.length;
      return (
        fateOf(process, Boolean(isGone)) ??
        (wasCutShort
          ? { ...signalled(signal, "and left in good order"), time: process.latestTime }
          : undefined)
      );
    });
  });
  return onsets.flatMap((onset, index) => {
    if (!onset) return [];
    const until = onsets.slice(index + 1).find(Boolean)?.time ?? end;
    const [earlier, later] = [chain.slice(0, index + 1), chain.slice(index + 1)];
    return withRecovery(onset, { earlier, later, until }, clock);
  });
}

/** torchft's other replicas fail the step, form a new quorum and go on. */
function addOtherReplicas(failure: Incident, attempts: Attempt[], clock: RunClock): void {
  const { replica } = failure.process;
  if (replica === undefined) return;
  const survivors = attempts.flatMap(({ processes: [process], replica: name }) => {
    if (!process || name === replica || clock.startOf(process) > failure.time) return [];
    const since = clock.own(process, failure.time);
    const isSoon = ({ time, step }: { time: number; step: number }) =>
      time >= since - 1 && time < since + NOTICE_SECONDS && step >= failure.step;
    const noticed = process.failedCommits.find(isSoon) ?? process.quorums.find(isSoon);
    const next = noticed && process.metrics.table.firstGoodStep(noticed.time);
    return noticed ? { process, noticed, next } : [];
  });
  const [first] = survivors;
  if (!first) return;

  const { process, noticed } = first;
  const what =
    noticed.type === "quorum"
      ? `joined quorum ${noticed.quorum}`
      : `could not commit step ${noticed.step}`;
  const time = Math.max(failure.time, clock.at(process, noticed.time));
  failure.stages.push({ stage: "detection", time, text: `${describeLane(process)} ${what}` });
  const wentOn = survivors.flatMap(({ process, next }) =>
    next
      ? {
          process,
          reason: "waiting" as const,
          from: failure.time,
          to: Math.max(failure.time, clock.at(process, next.time)),
        }
      : [],
  );
  failure.losses.push(...wentOn);
  if (wentOn.length === 0) return;
  failure.consequences.push(`${counted(wentOn.length, "other replica")} went on without it`);
  // They hold the state, so nothing is lost for want of a checkpoint.
  failure.unsavedSteps = undefined;
}
