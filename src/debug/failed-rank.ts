import { readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { evaluateScalar } from "../expression/evaluate";
import type { BreakpointSpec } from "../protocol/debug-wire";
import { PULSE_SUFFIX } from "../protocol/incident-events";
import { describeLane } from "../run/describe";
import { fateOf, isConsequence } from "../run/incidents/fate";
import type { ProcessState } from "../run/process";
import { parseLastWords } from "../run/pulse";
import { Stop } from "./stop/stop";
import { variablesOfFailed } from "./stop/variables";

/** The checkbox for failed ranks. The adapter judges it, since they cannot. */
export class FailureBreakpoint {
  private hits = 0;

  constructor(readonly spec: BreakpointSpec) {}

  /** Of a process that is gone. Counts a hit if it failed and the condition holds. */
  isHitBy(process: ProcessState): boolean {
    const { condition, hitCondition } = this.spec;
    const variables = variablesOfFailed(process);
    if (!variables.kind) return false;
    if (condition && evaluateScalar(condition, variables) !== true) return false;
    const hits = ++this.hits;
    return !hitCondition || evaluateScalar(hitCondition, { ...variables, hits }) === true;
  }
}

/** A crash, a signal and the very last steps are told only to a file, never over the socket. */
export async function hearLastWords(process: ProcessState, runDir: string): Promise<void> {
  const file = join(runDir, basename(process.id) + PULSE_SUFFIX);
  process.hearLastWords(parseLastWords(await readFile(file, "latin1").catch(() => "")));
}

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
