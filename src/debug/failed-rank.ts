import type { Frame } from "../protocol/events";
import { describeLane } from "../run/describe";
import type { ProcessState } from "../run/process";
import { Stop } from "./stop/stop";

/** Failures of these kinds only follow from another rank's. */
const CONSEQUENCES = ["peer", "timeout"];

/** A read-only stop on the last that is known of a process that is gone, if it failed. */
export function failureStop(process: ProcessState): Stop | undefined {
  const { failure, end, nextStep: step, latestTime } = process;
  if (!failure && end && !end.error && !end.exitCode) return undefined;
  const frames: Frame[] = failure
    ? [{ name: failure.phase, file: failure.file, line: failure.line }]
    : [];
  const event = {
    type: "stopped" as const,
    seq: 0,
    time: latestTime,
    reason: "failure",
    step,
    frames,
  };
  const stop = new Stop(process, event);
  const silence = "It ended without a word: it was killed, or its connection was lost for good.";
  stop.cause = {
    reason: "exception",
    description: `Failed at step ${step}`,
    title: `${describeLane(process)} failed · step ${step}`,
    text: failure?.error ?? end?.error ?? (end ? `It exited with code ${end.exitCode}.` : silence),
    isBystander: CONSEQUENCES.includes(failure?.kind ?? ""),
  };
  return stop;
}
