import { randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { Failure } from "../failure";
import type { ProbeClient } from "../node/run/client";
import { DEFAULT_RECONNECT_SECONDS } from "../node/run/feed";
import { LaunchedTrainer, type LaunchPlan } from "../node/run/launch";
import { poll } from "../node/run/poll";
import type { BreakpointSpec } from "../protocol/debug-wire";
import { describeLane } from "../run/describe";
import { RANK_FAILURE } from "./breakpoints/filters";
import type { Debuggee, DebuggeeListener, Thread } from "./debuggee";
import { Dialer, type Target } from "./dialer";
import { FailureBreakpoint, failureStop, hearLastWords } from "./failed-rank";
import type { Launched } from "./host";
import { type Arming, Rank } from "./rank";
import type { Landing } from "./stop/stop";

const ENDPOINT_POLL_MS = 200;
/** How much of a trainer's last output a launch error quotes, in characters. */
const QUOTED_OUTPUT = 1500;
/** How long a stop outlasts a broken tunnel. */
const TUNNEL_GRACE_SECONDS = 15;
/** How long a stop outlasts a window that may be reloading. */
const RELOAD_GRACE_SECONDS = 45;
/** How long torchrun has to start its workers again, before a job that lost them all is over. */
const RESTART_MS = 30_000;

/** The ranks of one training job, as they come and go during a debug session. */
export class Job implements Debuggee {
  private readonly ranks = new Map<number, Rank>();
  /** Ranks that have failed, and are shown until the user goes on. */
  private readonly failed = new Map<number, Thread>();

  private readonly attached = new AbortController();
  /** Later than `attached` during a Stop, which still waits for the trainer to exit. */
  private readonly left = new AbortController();
  private readonly session = randomUUID();
  private nextThreadId = 1;
  /** Unset until the editor has sent its configuration. */
  private breakpoints?: BreakpointSpec[];
  private onFailure?: FailureBreakpoint;
  private graceSeconds = 0;
  private reconnectSeconds = DEFAULT_RECONNECT_SECONDS;
  private trainer?: Promise<LaunchedTrainer>;
  private dialer?: Dialer;
  private runDir?: string;
  private exit?: { code?: number };
  private restartBy = 0;

  constructor(private readonly listener: DebuggeeListener) {}

  get threads(): ReadonlyMap<number, Thread> {
    return new Map([...this.ranks, ...this.failed]);
  }

  /** Resolves to false if a folder names no process to call. */
  async attach(target: Target, reconnectSeconds = this.reconnectSeconds): Promise<boolean> {
    this.reconnectSeconds = reconnectSeconds;
    if ("url" in target && reconnectSeconds > 0) this.graceSeconds = TUNNEL_GRACE_SECONDS;
    const failures = await this.dial(target).dialNew();
    if (this.nextThreadId === 1) {
      if (failures[0]) throw failures[0];
      return false;
    }
    for (const failure of failures) this.listener.unreached(failure);
    this.awaitLateRanks();
    return true;
  }

  /** Resolves to the id of the trainer's process once it is connected, unless the editor left. */
  async launch(plan: LaunchPlan): Promise<string | undefined> {
    const dialer = this.dial({ runDir: plan.runDir });
    await dialer.ignoreExisting();
    if (this.attached.signal.aborted) return;

    let output = "";
    this.trainer = LaunchedTrainer.start(plan, (text) => {
      output = (output + text).slice(-QUOTED_OUTPUT);
      this.listener.output(text);
    });
    const trainer = await this.trainer;
    const starting = new AbortController();
    void trainer.exited.then(() => starting.abort());

    let failure: Failure | undefined;
    await poll(ENDPOINT_POLL_MS, starting.signal, async () => {
      [failure] = await dialer.dialNew();
      if (failure || this.nextThreadId > 1 || this.attached.signal.aborted) starting.abort();
    });
    if (this.attached.signal.aborted) return;
    if (this.nextThreadId === 1) {
      // It would wait for an editor for ever.
      await trainer.terminate();
      throw failure ?? diedEarly(await trainer.exited, output);
    }
    this.endWith(trainer);
    this.awaitLateRanks();
    return [...this.ranks.values()][0]?.process.id;
  }

  /** Attaches to a trainer that the editor launched before a reload, and makes it ours to end. */
  async takeOver({ runDir, process: id }: Launched): Promise<string> {
    await this.attach({ runDir });
    const start = [...this.ranks.values()].find(({ process }) => process.id === id)?.process.start;
    if (start?.host !== hostname()) {
      const advice = "Its run is in the Ulpscope sidebar.";
      throw new Failure("trainer-gone", `The trainer has ended, or cannot be reached. ${advice}`);
    }
    const onOutput = (text: string) => this.listener.output(text);
    this.trainer = LaunchedTrainer.adopt({ pid: start.pid, runDir }, this.left.signal, onOutput);
    this.endWith(await this.trainer);
    return id;
  }

  setBreakpoints(breakpoints: BreakpointSpec[]): Promise<void> {
    this.breakpoints = breakpoints;
    const spec = breakpoints.find(({ on }) => on === RANK_FAILURE);
    if (spec?.id !== this.onFailure?.spec.id) this.onFailure = spec && new FailureBreakpoint(spec);
    return this.onEachRank((rank) => rank.arm(this.arming(breakpoints)));
  }

  pause(): Promise<void> {
    return this.onEachRank((rank) => rank.pause());
  }

  resume(): Promise<void> {
    this.dismissFailures();
    return this.onEachRank((rank) => rank.resume());
  }

  step(threadId: number, landing: Landing): Promise<void> {
    this.dismissFailures();
    return this.onEachRank((rank) => rank.step(landing, rank.threadId === threadId));
  }

  /** The probe ends a stop when its last debugger goes. */
  async detach(): Promise<void> {
    this.attached.abort();
    this.left.abort();
    await Promise.all([...this.ranks.values()].map((rank) => rank.leave()));
  }

  /** Leaves as a broken link would, so that a stop waits a while for the editor to come back. */
  async suspend(): Promise<void> {
    if (this.attached.signal.aborted) return;
    this.attached.abort();
    this.left.abort();
    await Promise.all([...this.ranks.values()].map((rank) => rank.suspend(RELOAD_GRACE_SECONDS)));
  }

  async terminate(): Promise<void> {
    // The editor follows every session with a `disconnect`, even one that has already let go.
    if (this.attached.signal.aborted) return;
    this.attached.abort();
    // Before detaching, or a held trainer would first write the faulty step.
    await (await this.trainer?.catch(() => undefined))?.terminate((interrupt) =>
      Promise.allSettled([...this.ranks.values()].map((rank) => rank.cancel(interrupt))),
    );
    await this.detach();
  }

  private endWith(trainer: LaunchedTrainer): void {
    void trainer.exited.then(async (code) => {
      await Promise.all([...this.ranks.values()].map((rank) => this.drop(rank)));
      this.exit = { code };
      this.endIfOver();
    });
  }

  private arming(breakpoints: BreakpointSpec[]): Arming {
    const { session, graceSeconds } = this;
    return { breakpoints, session, graceSeconds };
  }

  /** A rank that is out of reach is no error: the listener hears of that anyway. */
  private async onEachRank(action: (rank: Rank) => Promise<void>): Promise<void> {
    await Promise.all([...this.ranks.values()].map((rank) => whileOpen(rank, action(rank))));
  }

  private dial(target: Target): Dialer {
    if ("runDir" in target) this.runDir = target.runDir;
    this.dialer = new Dialer(target, (client, redial) => this.adopt(client, redial));
    return this.dialer;
  }

  private awaitLateRanks(): void {
    void poll(ENDPOINT_POLL_MS * 5, this.attached.signal, async () => {
      for (const failure of (await this.dialer?.dialNew()) ?? []) this.listener.unreached(failure);
      this.endIfOver();
    });
  }

  private async adopt(client: ProbeClient, redial: () => Promise<ProbeClient>): Promise<void> {
    const dialling = { redial, reconnectSeconds: this.reconnectSeconds };
    const rank = new Rank(this.nextThreadId++, client, dialling, this.listener, () =>
      this.listener.bound([...this.ranks.values()].flatMap(({ bindings }) => bindings)),
    );
    await whileOpen(rank, rank.feed.caughtUp);
    if (this.attached.signal.aborted) return rank.feed.close();

    this.ranks.set(rank.threadId, rank);
    this.restartBy = 0;
    this.listener.joined(rank);
    void rank.feed.over.then(() => this.drop(rank));
    if (this.breakpoints) await whileOpen(rank, rank.arm(this.arming(this.breakpoints)));
  }

  private async drop(rank: Rank): Promise<void> {
    const { threadId, process } = rank;
    rank.feed.close();
    if (this.runDir && !process.end) await hearLastWords(process, this.runDir);
    if (!this.ranks.delete(rank.threadId) || this.attached.signal.aborted) return;
    if (!process.end) {
      const why = "it was killed, or the network failed";
      this.listener.say(`Lost ${describeLane(process)} before it ended: ${why}.`);
    }
    const stop = failureStop(process);
    if (stop && this.onFailure?.isHitBy(process)) {
      const thread = { threadId, process, stop };
      stop.cause.breakpoints = [this.onFailure.spec.id];
      this.failed.set(threadId, thread);
      this.listener.stopped(thread, stop);
      this.pause().catch(() => {});
    } else {
      this.listener.left(rank);
    }
    // A launched job is over when its process exits, and has more to print until then.
    if (this.trainer) return;
    this.exit = { code: process.end?.exitCode };
    const mayRestart = stop && process.placement?.restarts !== undefined;
    if (mayRestart) this.restartBy = performance.now() + RESTART_MS;
    this.endIfOver();
  }

  private dismissFailures(): void {
    for (const thread of this.failed.values()) this.listener.left(thread);
    this.failed.clear();
    this.endIfOver();
  }

  private endIfOver(): void {
    const isOver = this.exit && this.threads.size === 0 && performance.now() >= this.restartBy;
    if (!isOver || this.attached.signal.aborted) return;
    this.attached.abort();
    this.listener.ended(this.exit?.code);
  }
}

function whileOpen(rank: Rank, request: Promise<void>): Promise<void> {
  return request.catch((error: unknown) => {
    // A rank that is relayed from its record takes no orders, and follows its peers.
    const isRelayed = error instanceof Failure && error.code === "other-host";
    if (rank.client.isOpen && !isRelayed) throw error;
  });
}

function diedEarly(exitCode: number | undefined, output: string): Failure {
  const said = output.trim() ? `Its last output:\n\n${output.trim()}` : "It printed nothing.";
  return new Failure(
    "trainer-exited",
    `The trainer exited with code ${exitCode} before Ulpscope could attach. Check "python", "program" and "args" in the launch configuration. ${said}`,
  );
}
