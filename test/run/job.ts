// Made-up processes of a job, in which step n has its update at second n of the attempt.
import { storyOf } from "../../src/run/incidents/story";
import type { ProcessState } from "../../src/run/process";
import type { Status } from "../../src/run/run";
import { processOf } from "./sample";

export interface Made {
  rank: number;
  ranks?: number;
  /** When it started. Its first step comes a second later. */
  at?: number;
  /** From the first, up to the one that it did not take. */
  steps?: [number, number];
  /** How far its clock is ahead. */
  skew?: number;
  replica?: string;
  /** More fields of its `start` event. */
  start?: object;
  /** Before the steps, and after them. `after` is in seconds since the last step. */
  before?: object[];
  later?: (object & { after?: number })[];
}

let made = 0;

export function rankOf(options: Made): ProcessState {
  const { rank, ranks = 2, at = 0, steps = [0, 10], skew = 0, replica } = options;
  const [first, last] = steps;
  const [start, end] = [1000 + at + skew, 1000 + at + skew + last - first];
  const place = { host: `node${rank}`, pid: 1, script: "train.py", cwd: "/", versions: {} };
  const id = `p${made++}`;
  const events = [
    {
      type: "start",
      time: start,
      format: 1,
      process: id,
      rank,
      worldSize: ranks,
      ...place,
      ...options.start,
    },
    { type: "placement", time: start, replica },
    ...(options.before ?? []).map((event) => ({
      time: start + 0.5,
      loadedAt: start + 0.5,
      ...event,
    })),
    ...Array.from({ length: last - first }, (_, index) => ({
      type: "step",
      time: start + 1 + index,
      step: first + index,
      loss: 1 / (1 + first + index),
    })),
    ...(options.later ?? []).map(({ after = 0.1, ...event }) => ({ time: end + after, ...event })),
  ];
  return processOf(events, id);
}

export const finished = (steps: number) => ({ type: "end", steps, exitCode: 0 });
export const resumed = (step: number) => ({ type: "restore", source: "file", step, path: "/a.pt" });
export const failed = (kind: string, step: number, more = {}) => ({
  type: "failure",
  kind,
  error: "RuntimeError: it failed",
  step,
  phase: "backward",
  ...more,
});

/** Those with no `end` event are in the state `otherwise`. */
export function tell(processes: ProcessState[], otherwise: Status = "killed") {
  return storyOf(processes, ({ end }) => (end ? "finished" : otherwise));
}
