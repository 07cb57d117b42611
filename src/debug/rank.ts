import type { ProbeClient } from "../node/run/client";
import type { EventOf, RunEvent } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { Params } from "../protocol/wire";
import { ProcessState } from "../run/process";

export type Breakpoints = Params<"setBreakpoints">;
export type StopReason = "exception" | "step" | "pause";

export interface RankListener {
  stopped(rank: Rank, reason: StopReason): void;
  resumed(rank: Rank): void;
  /** Each finding and each gap once, those from before we attached included. */
  found(finding: Finding): void;
  missed(gap: EventOf<"gap">): void;
}

/** One trainer process under the debugger, where it is a thread. */
export class Rank {
  readonly process: ProcessState;
  /** Events are news only once the editor has set its breakpoints. Until then they are history. */
  private armed = false;
  private stopShown = false;
  private stepping = false;

  constructor(
    readonly threadId: number,
    readonly client: ProbeClient,
    private readonly listener: RankListener,
  ) {
    this.process = new ProcessState(client.process);
  }

  readHistory(): Promise<void> {
    return this.client.subscribe(0, (event) => this.receive(event));
  }

  /** Sets the breakpoints. The first call also lets a waiting trainer start. */
  async arm(breakpoints: Breakpoints): Promise<void> {
    await this.client.request("setBreakpoints", breakpoints);
    if (this.armed) return;
    this.armed = true;
    for (const gap of this.process.gaps) this.listener.missed(gap);
    for (const { finding } of this.process.findings.values()) this.listener.found(finding);
    this.showStop();
    await this.client.request("ready", {});
  }

  async pause(): Promise<void> {
    await this.client.request("pause", {});
  }

  async resume(): Promise<void> {
    await this.client.request("continue", {});
  }

  /** Runs to the next training step. The pause is sent at once: a round trip could miss a step. */
  async step(): Promise<void> {
    this.stepping = true;
    await Promise.all([this.resume(), this.pause()]);
  }

  private receive(event: RunEvent): void {
    const isNewFinding = event.type === "finding" && this.process.isNew(event.finding);
    this.process.apply(event);
    if (!this.armed) return;

    if (isNewFinding) this.listener.found(event.finding);
    if (event.type === "gap") this.listener.missed(event);
    if (event.type === "stopped") this.showStop();
    if (this.stopShown && !this.process.stop) {
      this.stopShown = false;
      this.listener.resumed(this);
    }
  }

  private showStop(): void {
    const { stop } = this.process;
    if (!stop || stop.reason === "entry") return;
    const asked = this.stepping ? "step" : "pause";
    this.stepping = false;
    this.stopShown = true;
    this.listener.stopped(this, stop.reason === "fault" ? "exception" : asked);
  }
}
