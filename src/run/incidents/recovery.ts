// What came of a failure: the restart, the state that was loaded, and the first good step.
import type { EventOf } from "../../protocol/events";
import { counted } from "../../protocol/format";
import { checkpointName, describeLane, fileName } from "../describe";
import type { ProcessState } from "../process";
import { savedCheckpoints } from "../run";
import { recoveryVerdict } from "../verification";
import type { Attempt, RunClock } from "./attempts";
import type { Incident, Loss, Stage, Verification } from "./incident";

export interface Aftermath {
  /** The attempts of the replica up to the one that failed, and those since. */
  earlier: Attempt[];
  later: Attempt[];
  /** The time of the replica's next failure, or else of the run's end. */
  until: number;
}

export function withRecovery(failure: Incident, aftermath: Aftermath, clock: RunClock): Incident {
  const { earlier, until } = aftermath;
  const later = aftermath.later.filter((it) => isRestart(it, failure.process));
  const stages = [...failure.stages];
  if (later[0]) stages.push(restartStage(later[0], failure, clock));

  const attempt = later.find(({ processes }) => processes.some(hasResumed));
  const resumed = attempt && sameRankIn(bestInformed(attempt), failure);
  if (!attempt || !resumed) {
    const finisher = later.flatMap(({ processes }) => processes).find(hadNothingLeft(failure));
    const end = finisher ? clock.lastHeard(finisher) : Infinity;
    const unsavedSteps = finisher ? undefined : unsavedBy(failure, earlier);
    const recovered = finisher !== undefined;
    return { ...downUntil(failure, Math.min(end, until)), stages, recovered, unsavedSteps };
  }

  const restore = resumed.restores.find(({ from }) => from === undefined);
  const from = resumeStep(resumed, restore, failure.process);
  // A process that failed while it started up had nothing to finish but the step it would load.
  const step = hasResumed(failure.process) ? failure.step : Math.max(failure.step, from ?? 0);
  const good = firstFinishedGoodStep(resumed);
  const goodAt = good ? clock.at(resumed, good.time) : Infinity;
  if (restore && (restore.step ?? 1) > 0) stages.push(transferStage(resumed, restore, clock));
  if (good) stages.push(goodStepStage(good.step, goodAt));

  const down = downUntil(failure, Math.min(goodAt, until));
  const laterOn = later.slice(later.indexOf(attempt)).flatMap(({ processes }) => processes);
  return {
    ...down,
    step,
    stages,
    recovered: laterOn.some(firstFinishedGoodStep),
    lostSteps: from === undefined ? null : Math.max(0, step - from),
    losses: [...down.losses, ...redone(failure, earlier, from ?? step, clock)],
    verification: restore && verificationOf(attempt.processes, from ?? 0),
  };
}

/** Unrelated jobs may share a folder: another script, or one that trained at the same time. */
export function isRestart({ processes }: Attempt, failed: ProcessState): boolean {
  const scriptOf = ({ start }: ProcessState) => fileName(start?.script ?? "");
  const lastStepAt = failed.metrics.table.times.at(-1) ?? -Infinity;
  const ranAlongside = ({ start, metrics }: ProcessState) =>
    start?.host === failed.start?.host && (metrics.table.times[0] ?? Infinity) < lastStepAt;
  const goesOn = (it: ProcessState) =>
    scriptOf(it) === scriptOf(failed) || it.restores.some(({ step }) => step);
  return processes.some(goesOn) && !processes.some(ranAlongside);
}

export function downUntil(incident: Incident, end: number): Incident {
  const { process, time: from } = incident;
  const to = Math.max(from, end);
  return {
    ...incident,
    downtimeSeconds: to - from,
    losses: [{ process, reason: "down", from, to }],
  };
}

export function transferStage(
  process: ProcessState,
  { source, step, path, peer, loadedAt, file, line }: EventOf<"restore">,
  clock: RunClock,
): Stage {
  const what = step === undefined ? "a state whose step is unknown" : `the state of step ${step}`;
  const origin = source === "peer" ? `replica ${peer ?? "peers"}` : path && checkpointName(path);
  const text = `${describeLane(process)} loaded ${what}${origin ? ` from ${origin}` : ""}`;
  return { stage: "transfer", time: clock.at(process, loadedAt), text, path, file, line };
}

export function goodStepStage(step: number, time: number): Stage {
  return { stage: "goodStep", time, text: `training went on with step ${step}` };
}

/** The worst that any of the processes found, when it checked its state after `step`. */
export function verificationOf(processes: ProcessState[], step: number): Verification | undefined {
  const verdicts = processes.flatMap((process) => {
    const verdict = recoveryVerdict(process.verifications, step);
    if (!verdict) return [];
    const { outcome, message, finding: id } = verdict;
    return { outcome, message, finding: id === undefined ? undefined : { process, id } };
  });
  const differing = verdicts.filter(({ outcome }) => outcome === "differs");
  return (
    differing.find(({ finding }) => finding) ??
    differing[0] ??
    verdicts.find(({ outcome }) => outcome === "same") ??
    verdicts[0]
  );
}

function hasResumed({ metrics, restores }: ProcessState): boolean {
  return metrics.table.length > 0 || restores.length > 0;
}

/** A script may load on one rank and broadcast, and then only that rank knows the step. */
function bestInformed({ processes }: Attempt): ProcessState[] {
  const knowing = processes.filter(
    ({ restores: [first] }) => first?.step !== undefined && first.from === undefined,
  );
  return knowing.length > 0 ? knowing : processes.filter(hasResumed);
}

function sameRankIn(processes: ProcessState[], { rank }: Incident): ProcessState | undefined {
  return processes.find((process) => process.rank === rank) ?? processes[0];
}

function firstFinishedGoodStep(process: ProcessState): { step: number; time: number } | undefined {
  const good = process.metrics.table.firstGoodStep();
  const isFinished =
    good && (good.time < (process.metrics.table.times.at(-1) ?? 0) || good.step < process.nextStep);
  return isFinished ? good : undefined;
}

/** The job was lost after its last save, and the restart loaded that and found no step to do. */
function hadNothingLeft({ process: failed }: Incident) {
  return ({ end, start, checkpoints, failure }: ProcessState) =>
    end !== undefined &&
    !end.exitCode &&
    !failure &&
    start?.script === failed.start?.script &&
    checkpoints.some(({ action }) => action === "load");
}

function resumeStep(
  resumed: ProcessState,
  restore: EventOf<"restore"> | undefined,
  failed: ProcessState,
): number | undefined {
  if (!restore) return resumed.metrics.table.steps[0];
  if (restore.step !== undefined) return restore.step;
  // Every attempt may begin by loading the same pretrained weights.
  const before = failed.restores.find(({ from }) => from === undefined);
  const isSameStart = before && before.step === undefined && before.path === restore.path;
  return isSameStart && (restore.path !== undefined || failed.checkpoints.length === 0)
    ? 0
    : undefined;
}

function restartStage(attempt: Attempt, failure: Incident, clock: RunClock): Stage {
  const process = sameRankIn(attempt.processes, failure) as ProcessState;
  const restarts = process.placement?.restarts;
  const who =
    attempt.replica === undefined
      ? counted(attempt.processes.length, "rank")
      : `replica ${attempt.replica}`;
  const text = restarts
    ? `torchrun restarted ${who} (restart ${restarts})`
    : `${who} started again`;
  return { stage: "restart", time: Math.max(failure.time, clock.startOf(process)), text };
}

/** What a restart would have to do again. It is lost already, unless the job may yet go on. */
export function unsavedLosses(failure: Incident, chain: Attempt[], clock: RunClock): Loss[] {
  const { step, unsavedSteps, process } = failure;
  if (!unsavedSteps) return [];
  const earlier = chain.slice(0, chain.findIndex((it) => it.processes.includes(process)) + 1);
  const losses = redone(failure, earlier, step - unsavedSteps, clock);
  return losses.map((loss) => ({ ...loss, reason: "unsaved" }));
}

/** The time that went into the steps from `step` on, which may span several attempts. */
function redone(failure: Incident, earlier: Attempt[], step: number, clock: RunClock): Loss[] {
  return earlier.flatMap(({ processes }) => {
    // The lowest rank records the most steps.
    const [process] = processes as [ProcessState];
    const to = Math.min(failure.time, clock.lastHeard(process));
    const began = process.metrics.table.beganAt(step, Infinity);
    if (began === undefined || step >= process.nextStep) return [];
    const from = clock.at(process, began);
    return from < to ? { process, reason: "redone", from, to } : [];
  });
}

function unsavedBy({ step }: Incident, attempts: Attempt[]): number {
  const processes = attempts.flatMap((attempt) => attempt.processes);
  const kept = [
    savedCheckpoints(processes).at(-1)?.step,
    attempts.at(-1)?.processes[0]?.restores.at(-1)?.step,
  ];
  return Math.max(0, step - Math.max(...kept.map((it) => it ?? 0)));
}
