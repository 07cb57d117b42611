// How one process ended, from its own record alone.
import type { EventOf } from "../../protocol/events";
import type { ProcessState } from "../process";
import type { IncidentKind, Place } from "./incident";

export interface Fate extends Place {
  /** "peer" and "timeout" follow from another rank's failure. */
  kind: IncidentKind | "peer" | "timeout";
  /** Follows the name of the rank: "raised ValueError: boom". */
  text: string;
  phase?: string;
  signal?: string;
  /** On its own clock. For one that left no word, when it was last heard. */
  time: number;
}

/** A handler is given this many steps to save and leave. */
const STEPS_OF_GRACE = 2;
/** NCCL aborts a rank whose collective has timed out. */
const WAIT_BEFORE_ABORT_SECONDS = 10;

/** Undefined for a process that finished, that the user ended, or that is there and has not failed. */
export function fateOf(process: ProcessState, isGone: boolean): Fate | undefined {
  if (process.isCancelled) return undefined;
  const { failure, end, dump, pulse, latestTime: time } = process;
  const signal = process.signals.findLast(({ step }) => process.nextStep - step <= STEPS_OF_GRACE);
  if (failure) return failedBy(failure, signal);
  if (end?.error) return { kind: "exception", text: `raised ${end.error}`, time: end.time };
  if (end?.exitCode) return { kind: "exit", text: `exited with code ${end.exitCode}`, time };
  if (end) {
    // SIGUSR1 and the like may just as well ask for a save, shortly before the last step.
    const wasEnded = signal && ["SIGTERM", "SIGHUP"].includes(signal.signal);
    return wasEnded ? signalled(signal, "and left in good order") : undefined;
  }
  if (!isGone && !dump) return undefined;

  const phase = pulse?.phase;
  if (signal && (!dump || dump.signal === "SIGTERM")) return signalled(signal, "and was ended");
  if (!dump) return { kind: "killed", text: "was killed without warning", phase, time };
  if (dump.signal === "SIGTERM")
    return { kind: "signal", text: "got SIGTERM", phase, time, ...dump };
  const hadWaited = (openStallOf(process)?.seconds ?? 0) >= WAIT_BEFORE_ABORT_SECONDS;
  return hadWaited && dump.signal === "SIGABRT" && process.worldSize > 1
    ? { kind: "timeout", text: "was aborted after a long wait", phase, time, ...dump }
    : { kind: "crash", text: `crashed with ${dump.signal}`, phase, time, ...dump };
}

export function isConsequence({ kind }: Fate): boolean {
  return kind === "peer" || kind === "timeout";
}

export function signalled(event: EventOf<"signal">, outcome: string): Fate {
  const { signal, phase, file, line, time } = event;
  return { kind: "signal", text: `got ${signal} ${outcome}`, signal, phase, file, line, time };
}

/** The stall that it was still in when it was last heard, with its length up to then. */
export function openStallOf(process: ProcessState): EventOf<"stall"> | undefined {
  const stall = process.stalls.at(-1);
  if (!stall || stall.ended) return undefined;
  const time = Math.max(stall.time, (process.failure ?? process.end)?.time ?? process.latestTime);
  return { ...stall, time, seconds: stall.seconds + time - stall.time };
}

function failedBy(failure: EventOf<"failure">, signal: EventOf<"signal"> | undefined): Fate {
  const { kind, error, phase, file, line, time } = failure;
  const where = { phase, file, line, time };
  if (kind === "peer" || kind === "timeout")
    return { kind, text: `raised ${gist(error)}`, ...where };
  if (kind === "memory") {
    return { kind: "out-of-memory", text: `ran out of memory: ${error}`, ...where };
  }
  const text = kind === "exit" ? `left with ${error}` : `raised ${error}`;
  // Its handler may raise anything, but a warning that came steps before is not the cause.
  if (signal && (kind === "exit" || signal.step === failure.step)) {
    return signalled(signal, `and ${text}`);
  }
  if (exceptionClass(error) === "KeyboardInterrupt") {
    return { kind: "signal", text: "was interrupted by SIGINT", signal: "SIGINT", ...where };
  }
  return { kind: kind === "exit" ? "exit" : "exception", text, ...where };
}

/** The protocol gives an error as Python prints it: its class, then a colon and any message. */
function exceptionClass(error: string): string | undefined {
  return error.split(":", 1)[0];
}

/** Without the line of gloo's source that raised it, or its advice to look at the other ranks. */
function gist(error: string): string {
  return error.replace(/\[[^\]]*\.(cc|cpp|h):\d+\] /, "").replace(/\. This is typically.*/, "");
}
