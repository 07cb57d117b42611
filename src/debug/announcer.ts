import {
  ContinuedEvent,
  Event,
  ExitedEvent,
  OutputEvent,
  TerminatedEvent,
  ThreadEvent,
} from "@vscode/debugadapter";
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import type { Failure } from "../failure";
import type { Binding } from "../protocol/debug-wire";
import type { EventOf } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { DebuggeeListener, Thread } from "./debuggee";
import { SourceFiles } from "./source-files";
import type { Stop } from "./stop/stop";

/** Tells the editor, in the protocol's events, what happens to the job. */
export class Announcer implements DebuggeeListener {
  readonly files = new SourceFiles((message) => this.warn(message));
  private launched = false;

  constructor(
    private readonly send: (event: Dap.Event) => void,
    readonly bound: (bindings: Binding[]) => void,
  ) {}

  joined({ threadId }: Thread): void {
    this.send(new ThreadEvent("started", threadId));
  }

  left({ threadId }: Thread): void {
    this.send(new ThreadEvent("exited", threadId));
  }

  unreached({ message }: Failure): void {
    this.say(`Not attached to one process. ${message}`);
  }

  stopped({ threadId, process }: Thread, stop: Stop): void {
    const { reason, description, text, breakpoints, isBystander } = stop.cause;
    const body: Dap.StoppedEvent["body"] = {
      reason,
      threadId,
      description,
      text,
      hitBreakpointIds: breakpoints,
      preserveFocusHint: isBystander,
    };
    this.send(new Event("stopped", body));
    void this.files.compare(
      process,
      stop.frames().map(({ file }) => file),
    );
  }

  /** Also after our own `continue`, since the editor does not know when the sidebar sent it. */
  resumed({ threadId }: Thread): void {
    this.send(new ContinuedEvent(threadId, false));
  }

  found({ severity, message, fix, step, fromRank }: Finding): void {
    if (this.launched || fromRank !== undefined) return;
    this.say(`${severity}${step === undefined ? "" : ` at step ${step}`}: ${message} Fix: ${fix}`);
  }

  missed({ message }: EventOf<"gap">): void {
    if (!this.launched) this.say(`Not watched: ${message}`);
  }

  hashed({ process }: Thread, files: string[]): void {
    void this.files.compare(process, files);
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

  /** VS Code shows this as a notification, which would turn `[text](address)` into a link. */
  private warn(line: string): void {
    this.send(new OutputEvent(`${line.replaceAll("](", "] (")}\n`, "important"));
    this.say(line);
  }
}
