import { type Coverage, coverageOf, describeCoverage } from "../../run/coverage";
import { type Story, storyOf } from "../../run/incidents/story";
import type { Caveats } from "../../run/pages";
import type { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import { currentRanks, overallStatus, type Status } from "../../run/run";
import type { Address } from "./address";
import type { ProbeClient } from "./client";

/** A run, whether its events come from a folder or from a socket. */
export interface RunSource {
  /** The folder's path, with a number for an earlier run in it, or the socket's URL. */
  readonly key: string;
  /** The fields of an attach request for this run. */
  readonly attachTo: { runDir: string; run?: number } | Address;
  readonly processes: readonly ProcessState[];
  readonly problems: readonly Problem[];
  /** The runs that used the same folder before, oldest first. */
  readonly earlier?: readonly RunSource[];
  statusOf(process: ProcessState): Status;
  /** Catches up, and resolves to whether anything changed. Never rejects. */
  refresh(): Promise<boolean>;
  /** A connection of the caller's own, which the caller closes. */
  connect(process: ProcessState): Promise<ProbeClient>;
  dispose(): void;
}

export function statusOfRun(run: RunSource): Status {
  return overallStatus(currentRanks(run.processes).map((process) => run.statusOf(process)));
}

const stories = new WeakMap<RunSource, { stamp: string; story: Story }>();

/** The same object for as long as the run stays the same. */
export function storyOfRun(run: RunSource): Story {
  const { processes } = run;
  const stamp = processes.map((it) => `${it.id} ${it.revision} ${run.statusOf(it)}`).join();
  const cached = stories.get(run);
  if (cached?.stamp === stamp) return cached.story;
  const story = storyOf(processes, (process) => run.statusOf(process));
  stories.set(run, { stamp, story });
  return story;
}

export function coverageOfRun(run: RunSource): Coverage {
  return coverageOf(run.processes, (process) => run.statusOf(process));
}

/** What a page must say beside the run's findings. */
export function caveatsOfRun(run: RunSource): Caveats {
  const coverage = coverageOfRun(run);
  const { watched, reasons, lesser } = coverage;
  const heading = describeCoverage(coverage);
  return {
    unwatched: heading === undefined ? undefined : { heading, reasons, watched },
    caveats: [...lesser, ...run.problems.map(({ message }) => message)],
  };
}
