import { setTimeout as delay } from "node:timers/promises";
import { CapabilitiesEvent, DebugSession, Event, InitializedEvent } from "@vscode/debugadapter";
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { asFailure, Failure } from "../failure";
import { describeLane } from "../run/describe";
import { isLauncher } from "../run/run";
import { Announcer } from "./announcer";
import { attachOrRead } from "./attach";
import { Breakpoints } from "./breakpoints/breakpoints";
import { CAPABILITIES } from "./capabilities";
import { attachPlan, DETACH_REQUEST, launchPlan } from "./configuration";
import { isCommand, runCommand } from "./console/commands";
import { complete } from "./console/completion";
import { evaluate } from "./console/evaluate";
import { Controls, describeVerdict } from "./controls";
import type { Debuggee } from "./debuggee";
import type { SessionHost } from "./host";
import { exceptionInfo, Inspector } from "./inspector";
import { Job } from "./job";
import { RecordedRun } from "./recorded-run";
import { argumentsOf } from "./requests";
import type { Motion } from "./stop/walk";

/** A response waits this long for the trainer to find a breakpoint's layers. An event may follow. */
const BINDING_MS = 500;
const BINDING_POLL_MS = 20;

/** Gives the response's body. What it passes to `then` runs once the response has gone. */
type Handler = (args: never, then: (work: () => unknown) => void) => unknown;

/** The debug adapter: maps the editor's requests onto a live job, or onto a record. */
export class UlpscopeSession extends DebugSession {
  private readonly breakpoints = new Breakpoints();
  private readonly announcer = new Announcer(
    (event) => this.announce(event),
    (bindings) => this.redraw(this.breakpoints.bind(bindings)),
  );
  private readonly job = new Job(this.announcer);
  private debuggee: Debuggee = this.job;
  private readonly inspector = new Inspector(this.announcer.files);
  private readonly controls = new Controls(() => this.debuggee, this.inspector);
  private configured = false;
  private noDebug = false;
  private isLaunched = false;

  private readonly handlers: Record<string, Handler> = {
    attach: (args: unknown, then) => this.attach(args, then),
    launch: (args: Dap.LaunchRequestArguments) => this.launch(args),
    configurationDone: (_args, then) => {
      this.configured = true;
      then(() => this.applyBreakpoints());
    },
    disconnect: (args: Dap.DisconnectArguments | undefined, then) => {
      then(() => this.shutdown());
      return this.disconnect(args?.terminateDebuggee);
    },
    [DETACH_REQUEST]: (_args, then) => {
      then(() => this.announcer.ended());
      return this.disconnect(false);
    },

    setExceptionBreakpoints: (args: Dap.SetExceptionBreakpointsArguments) =>
      this.confirm(this.breakpoints.setFilters(args)),
    setFunctionBreakpoints: ({ breakpoints }: Dap.SetFunctionBreakpointsArguments) =>
      this.confirm(this.breakpoints.setLayers(breakpoints)),
    setBreakpoints: ({ source, breakpoints = [] }: Dap.SetBreakpointsArguments) => {
      const lines = breakpoints.map((it) => ({
        ...it,
        line: this.convertClientLineToDebugger(it.line),
      }));
      const path = this.convertClientPathToDebugger(source.path ?? "");
      return this.confirm(this.breakpoints.setLines(path, lines));
    },

    threads: () => ({ threads: this.threads() }),
    stackTrace: (args: Dap.StackTraceArguments) => this.stackTrace(args),
    scopes: ({ frameId }: Dap.ScopesArguments) => ({ scopes: this.inspector.scopes(frameId) }),
    variables: async ({ variablesReference }: Dap.VariablesArguments) => ({
      variables: await this.inspector.variables(variablesReference),
    }),
    exceptionInfo: (args: Dap.ExceptionInfoArguments) =>
      exceptionInfo(this.controls.held(args).stop),
    source: async ({ sourceReference }: Dap.SourceArguments) => ({
      content: await this.inspector.sourceText(sourceReference),
      mimeType: "text/x-python",
    }),
    evaluate: (args: Dap.EvaluateArguments) => this.evaluate(args),
    completions: ({ text, column, frameId }: Dap.CompletionsArguments) => {
      const typed = text.slice(0, this.convertClientColumnToDebugger(column) - 1);
      return { targets: complete(typed, this.controls.find({ frameId })) };
    },

    pause: (_args, then) => then(() => this.debuggee.pause()),
    continue: this.motion("continue"),
    reverseContinue: this.motion("reverseContinue"),
    next: this.motion("next"),
    stepIn: this.motion("stepIn"),
    stepOut: this.motion("stepOut"),
    stepBack: this.motion("stepBack"),
    nextStep: (args: unknown, then) => {
      const place = argumentsOf("nextStep", args);
      this.controls.held(place);
      then(() => this.controls.nextStep(place));
    },

    heldStop: (args: unknown) => ({
      stop: this.controls.held(argumentsOf("heldStop", args)).stop.id,
    }),
    resume: (args: unknown, then) => {
      this.controls.held(argumentsOf("resume", args));
      this.inspector.forget();
      then(() => this.debuggee.resume());
    },

    whatIf: async (args: unknown) => {
      const verdict = await this.controls.whatIf(argumentsOf("whatIf", args));
      this.announcer.say(`What if: ${describeVerdict(verdict)}`);
      return verdict;
    },
    act: async (args: unknown) => {
      const place = argumentsOf("heldStop", args);
      const message = await this.controls.act(argumentsOf("act", args), place);
      this.announcer.say(message);
      return { message };
    },
    exportReproduction: (args: unknown) =>
      this.controls.exportReproduction(argumentsOf("exportReproduction", args)),
    subject: (args: unknown) =>
      this.inspector.subject(argumentsOf("subject", args).variablesReference),
  };

  /** `probePath` is the folder that holds the bundled `ulpscope` Python package. */
  constructor(
    private readonly probePath: string,
    private readonly host?: SessionHost,
  ) {
    super();
    this.setDebuggerLinesStartAt1(true);
    this.setDebuggerColumnsStartAt1(true);
  }

  /** An editor that goes without a `disconnect` leaves even a launched trainer running. */
  override dispose(): void {
    void (this.host && this.isLaunched ? this.job.suspend() : this.debuggee.detach());
  }

  protected override initializeRequest(response: Dap.InitializeResponse): void {
    this.sendResponse(Object.assign(response, { body: CAPABILITIES }));
    this.sendEvent(new InitializedEvent());
  }

  protected override dispatchRequest(request: Dap.Request): void {
    const handler = Object.hasOwn(this.handlers, request.command) && this.handlers[request.command];
    if (handler) void this.answer(request, handler);
    else super.dispatchRequest(request);
  }

  private async answer({ seq, command, arguments: args }: Dap.Request, handler: Handler) {
    const response: Dap.Response = {
      type: "response",
      seq: 0,
      request_seq: seq,
      command,
      success: true,
    };
    let afterwards = (): unknown => undefined;
    try {
      response.body = await handler((args ?? {}) as never, (work) => {
        afterwards = work;
      });
      this.sendResponse(response);
    } catch (error) {
      // The base class looks in `variables` for anything that the message has in braces.
      const format = asFailure(error).message;
      return this.sendErrorResponse(response, { id: 1, format, variables: {} });
    }
    try {
      await afterwards();
    } catch (error) {
      this.announcer.say(asFailure(error).message);
    }
  }

  private announce(event: Dap.Event): void {
    if (["continued", "terminated"].includes(event.event)) this.host?.stopEnded();
    if (event.event === "exited" && event.body.exitCode) this.host?.failed();
    this.sendEvent(event);
  }

  /** By the protocol, a launched trainer ends unless the editor says otherwise. */
  private disconnect(terminate: boolean | undefined): Promise<void> {
    this.host?.stopEnded();
    // VS Code always says which it wants, except when its window is closing or reloading.
    if (this.host && this.isLaunched && terminate === undefined) return this.job.suspend();
    this.host?.released();
    return terminate === false ? this.debuggee.detach() : this.debuggee.terminate();
  }

  private async attach(args: unknown, then: (work: () => unknown) => void): Promise<void> {
    const plan = attachPlan(args);
    this.announcer.files.mappings = plan.pathMappings;
    this.controls.cwd = plan.cwd || this.controls.cwd;
    // Breakpoints may have come first, when their files could not be mapped yet.
    await this.applyBreakpoints();
    const folder = await attachOrRead(this.job, plan);
    if (!folder) return;
    this.debuggee = await RecordedRun.open(folder, this.announcer);
    this.redraw(this.breakpoints.disable("This is a record, which stops only at its faults."));
    then(() => this.applyBreakpoints());
  }

  private async launch(args: Dap.LaunchRequestArguments): Promise<void> {
    const plan = launchPlan(args, this.probePath);
    this.controls.cwd = plan.cwd;
    // "Run Without Debugging" records, and never stops. No configuration need follow it.
    if (args.noDebug) void this.job.setBreakpoints([]);
    this.noDebug = Boolean(args.noDebug);
    this.isLaunched = true;
    // Gives the Stop button its Disconnect alternative. An attached job is never ours to end.
    this.sendEvent(new CapabilitiesEvent({ supportTerminateDebuggee: true }));
    const earlier = this.host?.reattachTo;
    const { runDir } = earlier ?? plan;
    this.announcer.launching(runDir);
    this.host?.launching(runDir);
    const process = await (earlier ? this.job.takeOver(earlier) : this.job.launch(plan));
    if (process) this.host?.launched({ runDir, process });
  }

  private async applyBreakpoints(): Promise<void> {
    if (!this.configured || this.noDebug) return;
    const { files } = this.announcer;
    const specs = this.breakpoints.specs.map((it) => ({
      ...it,
      file: it.file && files.toRemote(it.file),
    }));
    await this.debuggee.setBreakpoints(specs);
  }

  private async confirm(ids: number[]): Promise<{ breakpoints: Dap.Breakpoint[] }> {
    await this.applyBreakpoints();
    const threads = [...this.debuggee.threads.values()];
    const canBind = this.configured && threads.some(({ process }) => process.models.size > 0);
    for (let left = canBind ? BINDING_MS : 0; left > 0; left -= BINDING_POLL_MS) {
      if (this.breakpoints.isPending(ids)) await delay(BINDING_POLL_MS);
    }
    return { breakpoints: this.breakpoints.show(ids).map((it) => this.inClientLines(it)) };
  }

  private redraw(changed: Dap.Breakpoint[]): void {
    for (const breakpoint of changed.map((it) => this.inClientLines(it))) {
      this.sendEvent(new Event("breakpoint", { reason: "changed", breakpoint }));
    }
  }

  private inClientLines<Item extends { line?: number }>(item: Item): Item {
    return { ...item, line: item.line && this.convertDebuggerLineToClient(item.line) };
  }

  private threads(): Dap.Thread[] {
    const threads = [...this.debuggee.threads.values()];
    const processes = threads.map(({ process }) => process);
    return threads
      .map(({ threadId: id, process }) => {
        return { id, name: isLauncher(process, processes) ? "launcher" : describeLane(process) };
      })
      .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  }

  private stackTrace({ threadId, startFrame = 0, levels }: Dap.StackTraceArguments) {
    const thread = this.debuggee.threads.get(threadId);
    if (!thread) throw new Failure("rank-gone", "That rank is no longer attached.");
    const frames = thread.stop ? this.inspector.stack(thread.stop) : [];
    const asked = frames.slice(startFrame, levels ? startFrame + levels : undefined);
    return { stackFrames: asked.map((it) => this.inClientLines(it)), totalFrames: frames.length };
  }

  private async evaluate({ expression, frameId, context }: Dap.EvaluateArguments) {
    // Never from a watch, which would act again at every stop.
    if (isCommand(expression) && context === "repl") {
      const result = await runCommand(expression, this.controls, { frameId });
      return { result, variablesReference: 0 };
    }
    const { stop, frame } = this.controls.held({ frameId });
    const variable = await evaluate(expression, stop, frame, context === "hover");
    const { value: result, ...rest } = this.inspector.present(variable);
    return { result, ...rest };
  }

  /** Within the held step only the editor moves. The trainer runs when a motion leaves that. */
  private motion(motion: Motion): Handler {
    return async ({ threadId }: { threadId?: number }, then) => {
      const held = this.controls.find({ threadId });
      const staysInStep = held !== undefined && (await held.stop.move(motion));
      then(() => {
        if (staysInStep) return this.announcer.stopped(held.thread, held.stop);
        this.inspector.forget();
        if (motion === "continue") return this.debuggee.resume();
        const landing = motion === "stepIn" ? { root: 0 } : {};
        return held && this.debuggee.step(held.thread.threadId, landing);
      });
      return motion === "continue" ? { allThreadsContinued: !staysInStep } : undefined;
    };
  }
}
