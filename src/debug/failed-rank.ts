import { describeLane } from "../run/describe";
import { fateOf, isConsequence } from "../run/incidents/fate";
import type { ProcessState } from "../run/process";
import { Stop } from "./stop/stop";

/** A read-only stop on the last that is known of a process that is gone, if it failed. */
export function failureStop(process: ProcessState): Stop | undefined {
  const fate = fateOf(process, true);
  if (!fate) return undefined;
  const { text, phase, file, line, time } = fate;
  const [step, lane] = [process.nextStep, describeLane(process)];
  const frames = [{ name: phase ?? `step ${step}`, file, line }];
  const stop = new Stop(process, {
    type: "stopped",
    seq: 0,
    time,
    reason: "failure",
    step,
    frames,
  });
  stop.cause = {
    reason: "exception",
    description: `Failed at step ${step}`,
    title: `${lane} failed · step ${step}`,
    text: `${lane} ${text}`,
    isBystander: isConsequence(fate),
  };
  return stop;
}
