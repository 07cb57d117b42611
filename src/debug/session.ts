import { CapabilitiesEvent, DebugSession, InitializedEvent } from "@vscode/debugadapter";
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { asFailure, Failure } from "../failure";
import { Announcer } from "./announcer";
import { attachTarget, DETACH_REQUEST, launchPlan } from "./configuration";
import { exceptionInfo, Inspector } from "./inspector";
import { Job } from "./job";
import type { Breakpoints, Rank } from "./rank";

const NON_FINITE_FILTER = "nonFinite";

const CAPABILITIES: Dap.Capabilities = {
  supportsConfigurationDoneRequest: true,
  supportsExceptionInfoRequest: true,
  exceptionBreakpointFilters: [
    {
      filter: NON_FINITE_FILTER,
      label: "NaN/Inf",
      description:
        "Stop where a value first goes non-finite. Masks and a loss scaler's routine skips do not count.",
      default: true,
    },
  ],
};

const NO_LINE_BREAKPOINTS =
  "Ulpscope stops on numbers, not on lines. Use the NaN/Inf breakpoint or Pause, or attach a Python debugger as well.";

/** The debug adapter: maps the editor's requests onto a `Job`. */
export class UlpscopeSession extends DebugSession {
  private readonly announcer = new Announcer((event) => this.sendEvent(event));
  private readonly job = new Job(this.announcer);
  private readonly inspector = new Inspector();
  private breakpoints: Breakpoints = { nonFinite: true };
  private configured = false;
  private noDebug = false;

  /** `probePath` is the folder that holds the bundled `ulpscope` Python package. */
  constructor(private readonly probePath: string) {
    super();
    this.setDebuggerLinesStartAt1(true);
    this.setDebuggerColumnsStartAt1(true);
  }

  /** An editor that goes without a `disconnect` leaves even a launched trainer running. */
  override dispose(): void {
    this.job.detach();
  }

  protected override initializeRequest(response: Dap.InitializeResponse): void {
    void this.answer(response, () => CAPABILITIES).then(() => {
      this.sendEvent(new InitializedEvent());
    });
  }

  protected override attachRequest(response: Dap.AttachResponse, args: unknown): void {
    void this.answer(response, () => this.job.attach(attachTarget(args)));
  }

  protected override launchRequest(response: Dap.LaunchResponse, args: Dap.LaunchRequestArguments) {
    void this.answer(response, () => {
      const plan = launchPlan(args, this.probePath);
      // "Run Without Debugging" records, and never stops. No configuration need follow it.
      if (args.noDebug) void this.job.setBreakpoints({ nonFinite: false });
      this.noDebug = Boolean(args.noDebug);
      // Gives the Stop button its Disconnect alternative. An attached job is never ours to end.
      this.sendEvent(new CapabilitiesEvent({ supportTerminateDebuggee: true }));
      this.announcer.launching(plan.runDir);
      return this.job.launch(plan);
    });
  }

  protected override disconnectRequest(
    response: Dap.DisconnectResponse,
    args?: Dap.DisconnectArguments,
  ): void {
    const leave = () =>
      args?.terminateDebuggee === false ? this.job.detach() : this.job.terminate();
    void this.answer(response, leave).then(() => this.shutdown());
  }

  protected override customRequest(command: string, response: Dap.Response, args: unknown): void {
    if (command === DETACH_REQUEST) {
      void this.answer(response, () => this.job.detach()).then(() => this.announcer.ended());
    } else {
      super.customRequest(command, response, args);
    }
  }

  protected override setExceptionBreakPointsRequest(
    response: Dap.SetExceptionBreakpointsResponse,
    { filters }: Dap.SetExceptionBreakpointsArguments,
  ): void {
    void this.answer(response, async () => {
      this.breakpoints = { nonFinite: filters.includes(NON_FINITE_FILTER) };
      await this.applyBreakpoints();
      return { breakpoints: filters.map((filter) => ({ verified: filter === NON_FINITE_FILTER })) };
    });
  }

  protected override setBreakPointsRequest(
    response: Dap.SetBreakpointsResponse,
    { breakpoints = [] }: Dap.SetBreakpointsArguments,
  ): void {
    void this.answer(response, () => ({
      breakpoints: breakpoints.map(({ line }) => ({
        verified: false,
        line,
        message: NO_LINE_BREAKPOINTS,
      })),
    }));
  }

  protected override configurationDoneRequest(response: Dap.ConfigurationDoneResponse): void {
    this.configured = true;
    void this.answer(response, () => this.applyBreakpoints());
  }

  protected override threadsRequest(response: Dap.ThreadsResponse): void {
    void this.answer(response, () => ({
      threads: [...this.job.ranks.values()]
        .sort((a, b) => a.process.rank - b.process.rank)
        .map(({ threadId, process }) => ({ id: threadId, name: `rank ${process.rank}` })),
    }));
  }

  protected override stackTraceRequest(
    response: Dap.StackTraceResponse,
    { threadId, startFrame = 0, levels }: Dap.StackTraceArguments,
  ): void {
    void this.answer(response, () => {
      const frames = this.inspector.stack(this.rank(threadId).process);
      const asked = frames.slice(startFrame, levels ? startFrame + levels : undefined);
      for (const frame of asked) frame.line &&= this.convertDebuggerLineToClient(frame.line);
      return { stackFrames: asked, totalFrames: frames.length };
    });
  }

  protected override scopesRequest(response: Dap.ScopesResponse, args: Dap.ScopesArguments): void {
    void this.answer(response, () => ({ scopes: this.inspector.scopes(args.frameId) }));
  }

  protected override variablesRequest(
    response: Dap.VariablesResponse,
    { variablesReference }: Dap.VariablesArguments,
  ): void {
    void this.answer(response, () => ({ variables: this.inspector.variables(variablesReference) }));
  }

  protected override exceptionInfoRequest(
    response: Dap.ExceptionInfoResponse,
    { threadId }: Dap.ExceptionInfoArguments,
  ): void {
    void this.answer(response, () => exceptionInfo(this.rank(threadId).process));
  }

  protected override evaluateRequest(response: Dap.EvaluateResponse): void {
    void this.answer(response, () => {
      throw new Failure(
        "unsupported",
        "Ulpscope evaluates no expressions. See the Variables view.",
      );
    });
  }

  protected override sourceRequest(response: Dap.SourceResponse): void {
    void this.answer(response, () => {
      throw new Failure("unsupported", "This file is on the trainer's machine, not on this one.");
    });
  }

  protected override pauseRequest(response: Dap.PauseResponse): void {
    this.control(response, (rank) => rank.pause());
  }

  protected override continueRequest(response: Dap.ContinueResponse): void {
    response.body = { allThreadsContinued: true };
    this.inspector.forget();
    this.control(response, (rank) => rank.resume());
  }

  // VS Code always shows all three step buttons. Each runs to the next training step.

  protected override nextRequest(response: Dap.Response): void {
    this.inspector.forget();
    this.control(response, (rank) => rank.step());
  }

  protected override stepInRequest(response: Dap.StepInResponse): void {
    this.nextRequest(response);
  }

  protected override stepOutRequest(response: Dap.StepOutResponse): void {
    this.nextRequest(response);
  }

  /**
   * Acts on every rank, as one held alone would stall the collectives of its peers. The response
   * goes first, because the protocol wants it before the stop that may follow at once.
   */
  private control(response: Dap.Response, action: (rank: Rank) => Promise<void>): void {
    this.sendResponse(response);
    this.job.onEachRank(action).catch((error) => this.announcer.say(asFailure(error).message));
  }

  private async applyBreakpoints(): Promise<void> {
    if (this.configured && !this.noDebug) await this.job.setBreakpoints(this.breakpoints);
  }

  private rank(threadId: number): Rank {
    const rank = this.job.ranks.get(threadId);
    if (!rank) throw new Failure("rank-gone", "That rank is no longer attached.");
    return rank;
  }

  private async answer<Response extends Dap.Response>(
    response: Response,
    work: () => Response["body"] | Promise<Response["body"]>,
  ): Promise<void> {
    try {
      response.body = await work();
      this.sendResponse(response);
    } catch (error) {
      // The base class looks in `variables` for anything that the message has in braces.
      this.sendErrorResponse(response, { id: 1, format: asFailure(error).message, variables: {} });
    }
  }
}
