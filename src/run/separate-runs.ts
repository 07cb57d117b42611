// Splits the processes in one folder into runs. A restart belongs to the run that it continues,
// and a fresh job begins a new one. Only the reader can tell, since a resume shows after the start.
import { attemptsOf, groupBy, type RunClock } from "./incidents/attempts";
import { controllersAmong } from "./incidents/supervision";
import type { ProcessState } from "./process";
import { findingsOf, isFault, trainers } from "./run";

/** How soon a job that was killed before its first save must be back, to count as restarted. */
const RETRY_SECONDS = 15 * 60;

type Processes = readonly ProcessState[];

/** The attempts of one run, oldest first. */
type Run = Processes[];

/** A reason for which `attempt` belongs to the run that has the processes `run`. */
type Evidence = (attempt: Processes, run: Processes, clock: RunClock) => boolean;

// The strongest come first. Each is tried on every earlier run, from the latest back.
const SAME_JOB: Evidence[] = [hasSameLauncher, isRequeued, runsBesideIt];
const RESUMES: Evidence[] = [loadsItsSave, resumesFromItsStep];

/** The processes of each run. The run that was started or restarted last comes last. */
export function separateRuns(processes: Processes): ProcessState[][] {
  if (processes.length < 2) return processes.length === 0 ? [] : [[...processes]];
  const { attempts, clock } = attemptsAmong(processes);
  let runs: Run[] = [];
  for (const attempt of attempts) {
    const joined = runsContinuedBy(attempt, runs, clock);
    runs = [...runs.filter((run) => !joined.includes(run)), [...joined.flat(), attempt]];
  }
  const order = new Map(processes.map((process, at) => [process, at]));
  return runs.map((run) => run.flat().sort((a, b) => (order.get(a) ?? 0) - (order.get(b) ?? 0)));
}

/** The runs so far that `attempt` shows to be one with it. */
function runsContinuedBy(attempt: Processes, runs: Run[], clock: RunClock): Run[] {
  const search = (reasons: Evidence[], among: Run[]) => {
    for (const holds of reasons) {
      const found = among.findLast((run) => holds(attempt, run.flat(), clock));
      if (found) return found;
    }
    return undefined;
  };
  const hasTrained = (run: Run) => run.some((it) => it.some(hasStepped));
  const own = search(SAME_JOB, runs);
  if (own && hasTrained(own)) return [own];

  // A launcher that has only just started is a run of its own until its workers resume.
  const others = runs.filter((run) => run !== own);
  const latest = others.at(-1);
  const resumed = search(RESUMES, others);
  // Restarts that died before they could load are known by the one that follows them.
  const failedStarts = resumed ? others.slice(others.findLastIndex(hasTrained) + 1) : [];
  const earlier = resumed ?? (latest && continuesLatest(attempt, latest, clock) && latest);
  return runs.filter((run) => run === own || run === earlier || failedStarts.includes(run));
}

/** The ranks that started together, and each launcher or controller alone, oldest first. */
function attemptsAmong(processes: Processes): { attempts: ProcessState[][]; clock: RunClock } {
  const candidates = trainers(processes);
  const controllers = new Set(controllersAmong(candidates));
  const ranks = new Set(candidates.filter((it) => !controllers.has(it)));
  const { replicas, clock } = attemptsOf([...ranks]);
  const attempts = [
    ...processes.filter((it) => !ranks.has(it)).map((it) => [it]),
    ...replicas.flat().flatMap((it) => groupBy(it.processes, ({ start }) => start?.parent)),
  ];
  const began = (attempt: Processes) =>
    attempt.reduce((first, it) => Math.min(first, clock.startOf(it)), Infinity);
  return { attempts: attempts.sort((a, b) => began(a) - began(b)), clock };
}

function hasSameLauncher(attempt: Processes, run: Processes): boolean {
  const namesOf = ({ id, start }: ProcessState) =>
    [id, start?.parent, start?.launch?.agent].filter((name) => name !== undefined);
  const known = new Set(run.flatMap(namesOf));
  return attempt.flatMap(namesOf).some((name) => known.has(name));
}

/** One allocation may run many jobs in turn, so the same Slurm id alone proves nothing. */
function isRequeued([first]: Processes, run: Processes): boolean {
  const { slurmJob, requeues = 0 } = first?.start?.launch ?? {};
  const before = run.filter(({ start }) => slurmJob && start?.launch?.slurmJob === slurmJob);
  return (
    before.length > 0 && before.every(({ start }) => (start?.launch?.requeues ?? 0) < requeues)
  );
}

function loadsItsSave(attempt: Processes, run: Processes): boolean {
  const saves = run.flatMap(({ checkpoints }) =>
    checkpoints.filter(({ action, step }) => action === "save" && step > 0),
  );
  const paths = new Set(saves.map(({ path }) => path));
  const stepsAndPaths = new Set(saves.map(({ step, path }) => `${step} ${path}`));
  return attempt.some((process) => {
    const resume = resumeOf(process);
    if (resume) return stepsAndPaths.has(`${resume.step} ${resume.path}`);
    // It found no step left to do, or has not reached its first.
    const loads = hasStepped(process) ? [] : process.checkpoints;
    return loads.some(({ action, path }) => action === "load" && paths.has(path));
  });
}

/** The file may have been renamed. Two jobs that both start from a third's step are unrelated. */
function resumesFromItsStep(attempt: Processes, run: Processes): boolean {
  const steps = new Set(attempt.flatMap((process) => resumeOf(process)?.step ?? []));
  return [...steps].some((step) =>
    run.some((it) => (it.metrics.table.steps[0] ?? Infinity) < step && step <= it.nextStep + 1),
  );
}

/** As torchft's replicas and Monarch's actors do. A script that is started again does not. */
function runsBesideIt([first]: Processes, run: Processes, clock: RunClock): boolean {
  if (!first) return false;
  const began = clock.startOf(first);
  const wasTraining = (it: ProcessState) =>
    clock.at(it, it.metrics.table.times[0] ?? Infinity) < began;
  const busyParents = new Set(run.filter(wasTraining).map(({ start }) => start?.parent));
  return run.some((it) => {
    const isSameRole = it.replica === first.replica && it.start?.script === first.start?.script;
    const isRival = isSameRole && (wasTraining(it) || busyParents.has(it.id));
    return clock.lastHeard(it) > began && !isRival;
  });
}

/** Signs of a restart that do not say of which run. */
function continuesLatest(attempt: Processes, latest: Run, clock: RunClock): boolean {
  const before = latest.at(-1) ?? [];
  const hasFailed = before.some((it) => it.hasEndedBadly || !(it.end || it.isCancelled));
  const loadedBefore = new Set(before.flatMap((it) => resumeOf(it)?.path ?? []));
  const isRestart = (process: ProcessState) => {
    const resume = resumeOf(process);
    const isOwnState = resume?.step && (resume.source === "peer" || resume.basis === "saved");
    // Every job of a script may begin by loading the same pretrained weights.
    const mayBeOwnState =
      resume &&
      resume.step === undefined &&
      (resume.path === undefined ? !before.some(resumeOf) : !loadedBefore.has(resume.path)) &&
      before.some(({ start }) => start?.script === process.start?.script);
    const isUntold = !process.start?.launch;
    return isUntold || process.placement?.restarts || isOwnState || (mayBeOwnState && hasFailed);
  };
  return attempt.some(isRestart) || isRetry(attempt, latest, clock);
}

/** The same command soon after a healthy job was killed, with no checkpoint to resume from. */
function isRetry(attempt: Processes, latest: Run, clock: RunClock): boolean {
  const [first] = attempt;
  const run = latest.flat();
  const wasKilled = (it: ProcessState) =>
    first !== undefined &&
    !(it.end || it.failure || it.isCancelled) &&
    it.start?.launch?.command === first.start?.launch?.command &&
    clock.lastHeard(it) <= clock.startOf(first) &&
    clock.startOf(first) - clock.lastHeard(it) < RETRY_SECONDS;
  const hasSaved = run.some((it) => it.checkpoints.some(({ action }) => action === "save"));
  return Boolean(latest.at(-1)?.some(wasKilled)) && !hasSaved && !findingsOf(run).some(isFault);
}

/** The state that it began from, as opposed to a rollback. */
function resumeOf({ restores }: ProcessState) {
  return restores.find(({ from }) => from === undefined);
}

function hasStepped({ metrics }: ProcessState): boolean {
  return metrics.table.length > 0;
}
