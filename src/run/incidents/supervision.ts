// Monarch's supervision failures. It reports in prose, which names the actor and ends in the reason.
import type { EventOf } from "../../protocol/events";
import type { ProcessState } from "../process";
import { startTime } from "../run";
import type { RunClock } from "./attempts";
import { type Incident, incidentFrom } from "./incident";

type Supervision = EventOf<"supervision">;

/** A process that dies takes all its actors with it, and each of their meshes reports that. */
const SAME_FAILURE_SECONDS = 5;
/** How long after a worker's failure its supervisor may hear of it. */
const NOTICE_SECONDS = 120;

/** Processes that take no step while others, which call themselves ranks too, train. */
export function controllersAmong(processes: readonly ProcessState[]): ProcessState[] {
  const hasStepped = ({ metrics }: ProcessState) => metrics.table.length > 0;
  const workers = processes.filter(hasStepped);
  return processes.filter((process) => {
    if (hasStepped(process)) return false;
    if (process.supervisions.length > 0) return true;
    const isAlone =
      process.worldSize === 1 &&
      process.placement?.restarts === undefined &&
      process.replica === undefined;
    const outlives = (worker: ProcessState) =>
      startTime(worker) > startTime(process) &&
      (worker.metrics.table.times[0] as number) < process.latestTime;
    return isAlone && workers.some(outlives);
  });
}

/** The workers that got SIGTERM only because their controller was leaving. */
export function dismissedBy(
  controllers: ProcessState[],
  processes: ProcessState[],
  clock: RunClock,
): Set<ProcessState> {
  const wasDismissed = (worker: ProcessState) => (controller: ProcessState) => {
    const left = clock.at(controller, controller.failure?.time ?? controller.latestTime);
    return controller.end && Math.abs(clock.lastHeard(worker) - left) < SAME_FAILURE_SECONDS;
  };
  return new Set(
    processes.filter((it) => it.dump?.signal === "SIGTERM" && controllers.some(wasDismissed(it))),
  );
}

export function describeSupervision({ report }: Supervision): string {
  const lines = report.trim().split(/\s*\n\s*/);
  return `Monarch: ${lines.length > 1 ? `${lines[0]} ${lines.at(-1)}` : lines[0]}`;
}

/** Those that no worker's own record explains. The others become the detection of its failure. */
export function supervised(
  processes: readonly ProcessState[],
  failures: Incident[],
  clock: RunClock,
): Incident[] {
  const noticed = new Set<Incident>();
  return processes.flatMap((process) =>
    distinct(process.supervisions).flatMap((event) => {
      const time = clock.at(process, event.time);
      const cause = describeSupervision(event);
      const known = failures.findLast(
        (it) => !noticed.has(it) && time > it.time - 1 && time < it.time + NOTICE_SECONDS,
      );
      if (known) {
        noticed.add(known);
        known.stages.push({ stage: "detection", time: Math.max(time, known.time), text: cause });
        return [];
      }
      const { end, failure } = process;
      const rank = rankIn(event) ?? process.rank;
      const [worker = process] = processes
        .filter((it) => it.rank === rank && it.metrics.table.length > 0 && clock.startOf(it) < time)
        .sort((a, b) => clock.startOf(b) - clock.startOf(a));
      return {
        ...incidentFrom({
          kind: "supervision",
          process: worker,
          step: worker.nextStep,
          cause,
          time,
        }),
        rank,
        // A controller takes no steps, so all that it can show is that it came through.
        recovered: end !== undefined && !end.exitCode && !failure,
      };
    }),
  );
}

/** One for each failure, and a mesh of the script's own before Monarch's logger. */
function distinct(events: Supervision[]): Supervision[] {
  const kept: Supervision[] = [];
  for (const event of events) {
    const last = kept.at(-1);
    const isSame =
      last && event.time - last.time < SAME_FAILURE_SECONDS && rankIn(last) === rankIn(event);
    if (!isSame) kept.push(event);
    else if (last.mesh.startsWith("logger")) kept[kept.length - 1] = event;
  }
  return kept;
}

/** From coordinates such as `{'hosts': 1/2, 'gpus': 3/8}`, which count row by row. */
function rankIn({ report }: Supervision): number | undefined {
  const point = /\{('\w+': \d+\/\d+(, ?)?)+\}/.exec(report)?.[0];
  if (!point) return undefined;
  return [...point.matchAll(/(\d+)\/(\d+)/g)].reduce(
    (rank, [, index, size]) => rank * Number(size) + Number(index),
    0,
  );
}
