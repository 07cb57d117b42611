import { type Story, storyOf } from "../../run/incidents/story";
import type { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import { currentRanks, overallStatus, type Status } from "../../run/run";
import type { Address } from "./address";
import type { ProbeClient } from "./client";

/** A run, whether its events come from a folder or from a socket. */
export interface RunSource {
  /** The folder's path, or the socket's URL. */
  readonly key: string;
  /** The fields of an attach request for this run. */
  readonly attachTo: { runDir: string } | Address;
  readonly processes: readonly ProcessState[];
  readonly problems: readonly Problem[];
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
