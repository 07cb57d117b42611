// What a session debugs: a live job, or a run's record.
import type { Failure } from "../failure";
import type { Binding, BreakpointSpec } from "../protocol/debug-wire";
import type { EventOf } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { ProcessState } from "../run/process";
import type { Landing, Stop } from "./stop/stop";

/** One trainer process. */
export interface Thread {
  readonly threadId: number;
  readonly process: ProcessState;
  /** Present while the editor is shown a stop. */
  readonly stop?: Stop;
}

export interface Debuggee {
  /** By thread id. */
  readonly threads: ReadonlyMap<number, Thread>;
  /** The first call also lets a waiting trainer start. */
  setBreakpoints(breakpoints: BreakpointSpec[]): Promise<void>;
  /** These act on every rank, as one held alone would stall the collectives of its peers. */
  pause(): Promise<void>;
  resume(): Promise<void>;
  /** Runs to the next training step, where the thread `threadId` has the focus. */
  step(threadId: number, landing: Landing): Promise<void>;
  /** Leaves the job running. */
  detach(): Promise<void>;
  /** Ends a trainer that we launched. One that we attached to is only left. */
  terminate(): Promise<void>;
}

export interface DebuggeeListener {
  joined(thread: Thread): void;
  left(thread: Thread): void;
  stopped(thread: Thread, stop: Stop): void;
  resumed(thread: Thread): void;
  /** Each finding and each gap once, those from before we attached included. */
  found(finding: Finding): void;
  missed(gap: EventOf<"gap">): void;
  /** The hashes of these source files have come. */
  hashed(thread: Thread, files: string[]): void;
  /** What every rank says of the breakpoints. */
  bound(bindings: Binding[]): void;
  /** A rank that could not be reached, while others could. */
  unreached(failure: Failure): void;
  /** The trainer's own output. */
  output(text: string): void;
  /** A line for the Debug Console. */
  say(line: string): void;
  ended(exitCode?: number): void;
}
