import { spawn } from "node:child_process";
import { once } from "node:events";
import { DebugClient } from "@vscode/debugadapter-testsupport";
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { onTestFinished, vi } from "vitest";
import { cli } from "../paths";
import { PATIENCE } from "./trainer";

const EVENTS = ["stopped", "continued", "exited", "terminated"];

/** `ulpscope dap`, spoken to as an editor would. It is killed when the test ends. */
export class Adapter extends DebugClient {
  /** The Debug Console. */
  output = "";
  /** The events that no call of `take` has returned yet. */
  readonly unread: Dap.Event[] = [];
  /** The latest word on each breakpoint, by id. */
  readonly breakpoints = new Map<number | undefined, Dap.Breakpoint>();
  /** The top frame of the latest stop that `stop` returned. */
  top?: Dap.StackFrame;
  private threadId = 1;
  // DebugClient's own way of starting an adapter passes no arguments.
  private readonly child = spawn(process.execPath, [cli, "dap"]);

  constructor() {
    super(process.execPath, cli, "ulpscope");
    this.connect(this.child.stdout, this.child.stdin);
    for (const name of EVENTS) this.on(name, (event) => this.unread.push(event));
    this.on("output", ({ body }: Dap.OutputEvent) => {
      this.output += body.output;
    });
    this.on("breakpoint", ({ body: { breakpoint } }: Dap.BreakpointEvent) => {
      this.breakpoints.set(breakpoint.id, breakpoint);
    });
    onTestFinished(() => void this.child.kill("SIGKILL"));
  }

  /** Goes through the start of a session in VS Code's order, with its default breakpoints. */
  static async begin(
    request: "attach" | "launch",
    args: object,
    setMore?: (adapter: Adapter) => Promise<unknown>,
  ) {
    const adapter = new Adapter();
    const initialized = once(adapter, "initialized");
    const { body } = await adapter.initializeRequest();
    const defaults = body?.exceptionBreakpointFilters?.filter((it) => it.default) ?? [];
    const configure = async () => {
      await initialized;
      await adapter.setExceptionBreakpointsRequest({
        filters: defaults.map(({ filter }) => filter),
      });
      await setMore?.(adapter);
      await adapter.configurationDoneRequest();
    };
    const started = [adapter.send(request, args), configure()];
    // Even if one fails, or the other would go on writing to an adapter that the test has killed.
    await Promise.allSettled(started);
    await Promise.all(started);
    return adapter;
  }

  /** The body of the next event of this name. */
  async take(name: string): Promise<Dap.Event["body"]> {
    const missing = () => new Error(`No ${name} event. The console has:\n${this.output}`);
    const index = await vi.waitFor(() => {
      const found = this.unread.findIndex(({ event }) => event === name);
      if (found < 0 && !this.unread.some(({ event }) => event === "terminated")) throw missing();
      return found;
    }, PATIENCE);
    if (index < 0) throw missing();
    return this.unread.splice(index, 1)[0]?.body;
  }

  /** The next stop as a line of a transcript: its reason, the editor's words, and the top line. */
  async stop(): Promise<string> {
    const { threadId, reason, description } = await this.take("stopped");
    this.threadId = threadId;
    [this.top] = await this.frames(threadId);
    return `${reason}: ${description}, line ${this.top?.line}`;
  }

  /** Presses a button of the debug toolbar, and returns the stop that follows. */
  async press(button: string): Promise<string> {
    await this.send(button, { threadId: this.threadId });
    return this.stop();
  }

  /** The result, or the error's message. */
  async print(expression: string, context = "repl"): Promise<string> {
    return this.evaluateRequest({ expression, context, frameId: this.top?.id }).then(
      ({ body }) => body.result,
      (error: Error) => `error: ${error.message}`,
    );
  }

  async breakOn(...breakpoints: Dap.FunctionBreakpoint[]): Promise<Dap.Breakpoint[]> {
    return this.note(await this.setFunctionBreakpointsRequest({ breakpoints }));
  }

  async breakAt(path: string, ...breakpoints: Dap.SourceBreakpoint[]): Promise<Dap.Breakpoint[]> {
    return this.note(await this.setBreakpointsRequest({ source: { path }, breakpoints }));
  }

  /** Ticks these checkboxes, each with its condition. */
  async tick(filters: Record<string, string | undefined>): Promise<Dap.Breakpoint[]> {
    const filterOptions = Object.entries(filters).map(([filterId, condition]) => {
      return { filterId, condition };
    });
    return this.note(await this.setExceptionBreakpointsRequest({ filters: [], filterOptions }));
  }

  private note({ body }: Dap.Response): Dap.Breakpoint[] {
    for (const breakpoint of body.breakpoints) this.breakpoints.set(breakpoint.id, breakpoint);
    return body.breakpoints;
  }

  async frames(threadId: number): Promise<Dap.StackFrame[]> {
    return (await this.stackTraceRequest({ threadId })).body.stackFrames;
  }

  /** The values, by name, found by opening a scope of a frame and then the variables in `path`. */
  async values(frame: Dap.StackFrame | undefined, ...path: string[]) {
    const { scopes } = (await this.scopesRequest({ frameId: frame?.id ?? 0 })).body;
    let level: { name: string; value?: string; variablesReference: number }[] = scopes;
    for (const name of path) {
      const opened = level.find((it) => it.name === name);
      if (!opened) throw new Error(`No ${name} among ${level.map((it) => it.name)}`);
      const { variablesReference } = opened;
      level = (await this.variablesRequest({ variablesReference })).body.variables;
    }
    return Object.fromEntries(level.map(({ name, value }) => [name, value]));
  }

  /** As when the editor crashes. */
  async kill(): Promise<void> {
    this.child.kill("SIGKILL");
    await once(this.child, "exit");
  }
}
