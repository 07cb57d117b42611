import {
  ContinuedEvent,
  Event,
  ExitedEvent,
  OutputEvent,
  TerminatedEvent,
  ThreadEvent,
} from "@vscode/debugadapter";
import type { DebugProtocol } from "@vscode/debugprotocol";
import type { Failure } from "../failure";
import type { EventOf } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { describeKind } from "../run/describe";
import type { JobListener } from "./job";
import type { Rank, StopReason } from "./rank";

/** Tells the editor, in the protocol's events, what happens to the job. */
export class Announcer implements JobListener {
  private launched = false;

  constructor(private readonly send: (event: DebugProtocol.Event) => void) {}

  joined(rank: Rank): void {
    this.send(new ThreadEvent("started", rank.threadId));
  }

  left({ threadId, process }: Rank): void {
    if (!process.end) {
      this.say(`Lost rank ${process.rank} before it ended: it was killed, or the network failed.`);
    }
    this.send(new ThreadEvent("exited", threadId));
  }

  unreached({ message }: Failure): void {
    this.say(`Not attached to one process. ${message}`);
  }

  stopped({ threadId, process }: Rank, reason: StopReason): void {
    const finding = process.stopFinding;
    const why = finding ? `on ${describeKind(finding)} ` : "";
    const body: DebugProtocol.StoppedEvent["body"] = {
      reason,
      threadId,
      description: `Paused ${why}at step ${process.stop?.step}`,
      text: finding?.message,
    };
    this.send(new Event("stopped", body));
  }

  /** Also after our own `continue`, since the editor does not know when the sidebar sent it. */
  resumed(rank: Rank): void {
    this.send(new ContinuedEvent(rank.threadId, false));
  }

  found({ severity, message, fix, step }: Finding): void {
    const when = step === undefined ? "" : ` at step ${step}`;
    if (!this.launched) this.say(`${severity}${when}: ${message} Fix: ${fix}`);
  }

  missed({ message }: EventOf<"gap">): void {
    if (!this.launched) this.say(`Not watched: ${message}`);
  }

  /** A launched trainer prints its findings and gaps itself, so they are not repeated. */
  launching(runDir: string): void {
    this.launched = true;
    this.say(`Recording to ${runDir}`);
  }

  output(text: string): void {
    this.send(new OutputEvent(text, "stdout"));
  }

  ended(exitCode?: number): void {
    if (exitCode !== undefined) this.send(new ExitedEvent(exitCode));
    this.send(new TerminatedEvent());
  }

  say(line: string): void {
    this.send(new OutputEvent(`${line}\n`, "console"));
  }
}
