import { setTimeout as delay } from "node:timers/promises";
import type { ProbeClient } from "../node/run/client";
import { Feed, type FeedOptions } from "../node/run/feed";
import type { Binding } from "../protocol/debug-wire";
import type { RunEvent } from "../protocol/events";
import type { Params } from "../protocol/wire";
import { describeLane } from "../run/describe";
import { ProcessState } from "../run/process";
import type { DebuggeeListener, Thread } from "./debuggee";
import { type Landing, Stop } from "./stop/stop";

export type Arming = Params<"setBreakpoints">;
export type Dialling = Pick<FeedOptions, "redial" | "reconnectSeconds">;

/** How long a goodbye may take. The trainer may be frozen. */
const LEAVE_MS = 500;

/** One live trainer process under the debugger. */
export class Rank implements Thread {
  readonly process: ProcessState;
  readonly feed: Feed;
  stop?: Stop;
  bindings: Binding[] = [];

  /** Events are news only once the editor has set its breakpoints. Until then they are history. */
  private isArmed = false;
  private arming?: Arming;
  /** While catching up, a stop may have ended already. */
  private isBehind = false;
  private stepping?: { landing: Landing; hasFocus: boolean };

  constructor(
    readonly threadId: number,
    client: ProbeClient,
    dialling: Dialling,
    private readonly listener: DebuggeeListener,
    private readonly onBound: () => void,
  ) {
    this.process = new ProcessState(client.process);
    this.feed = new Feed(client, {
      ...dialling,
      onEvent: (event) => this.receive(event),
      onLost: () => {
        this.isBehind = true;
        listener.say(`Lost the connection to ${describeLane(this.process)}. Reconnecting.`);
      },
      onRestored: () => void this.restore().catch(() => {}),
    });
  }

  get client(): ProbeClient {
    return this.feed.client;
  }

  /** Sets the breakpoints. The first call also lets a waiting trainer start. */
  async arm(arming: Arming): Promise<void> {
    this.arming = arming;
    this.client.onBound = (bindings) => {
      this.bindings = bindings;
      this.onBound();
    };
    await this.client.request("setBreakpoints", arming);
    if (this.isArmed) return;
    this.isArmed = true;
    const { gaps, findings, sources } = this.process;
    for (const gap of gaps.values()) this.listener.missed(gap);
    for (const { finding } of findings.values()) this.listener.found(finding);
    this.listener.hashed(this, [...sources.keys()]);
    void this.showStop();
    await this.client.request("ready", {});
  }

  async pause(): Promise<void> {
    await this.client.request("pause", {});
  }

  async resume(): Promise<void> {
    this.stepping = undefined;
    await this.client.request("continue", {});
  }

  async step(landing: Landing, hasFocus: boolean): Promise<void> {
    this.stepping = { landing, hasFocus };
    await this.client.request("step", {});
  }

  /** Says so first, or the probe would take it for a broken link and keep its stop a while. */
  leave(): Promise<void> {
    return this.closeAfter(this.client.request("leave", {}));
  }

  /** Goes without a goodbye, and has a stop wait this long for the next editor. */
  suspend(graceSeconds: number): Promise<void> {
    const arming = { breakpoints: [], ...this.arming, graceSeconds };
    return this.closeAfter(this.client.request("setBreakpoints", arming));
  }

  /** Records that the user is ending the job. */
  async cancel(interrupt: boolean): Promise<void> {
    await this.client.request("cancel", { interrupt });
  }

  private async closeAfter(request: Promise<unknown>): Promise<void> {
    await Promise.race([request.catch(() => {}), delay(LEAVE_MS, undefined, { ref: false })]);
    this.feed.close();
  }

  private async restore(): Promise<void> {
    this.isBehind = false;
    this.listener.say(`Reconnected to ${describeLane(this.process)}. No event was missed.`);
    if (this.arming) await this.arm(this.arming);
    if (!this.stop) await this.showStop();
  }

  private receive(event: RunEvent): void {
    const isNewFinding = event.type === "finding" && this.process.isNew(event.finding);
    this.process.apply(event);
    if (!this.isArmed) return;

    if (isNewFinding) this.listener.found(event.finding);
    if (event.type === "gap") this.listener.missed(event);
    if (event.type === "sources") {
      this.listener.hashed(
        this,
        event.files.map(({ file }) => file),
      );
    }
    if (this.stop && this.stop.event !== this.process.stop) {
      this.stop = undefined;
      this.listener.resumed(this);
    }
    if (event.type === "stopped" && !this.isBehind) void this.showStop();
  }

  private async showStop(): Promise<void> {
    const event = this.process.stop;
    if (!event || event.reason === "entry") return;
    const { stepping } = this;
    this.stepping = undefined;
    const stop = await new Stop(this.process, event, () => this.client).begin(stepping?.landing);
    if (this.process.stop !== event || this.stop) return;
    if (stepping && stop.cause.reason === "step") stop.cause.isBystander = !stepping.hasFocus;
    this.stop = stop;
    this.listener.stopped(this, stop);
  }
}
