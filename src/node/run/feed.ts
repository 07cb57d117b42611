import { hostname } from "node:os";
import { setTimeout as delay } from "node:timers/promises";
import { asFailure } from "../../failure";
import type { EventOf, RunEvent } from "../../protocol/events";
import type { ProbeClient } from "./client";
import { pidExists } from "./pid";
import { poll } from "./poll";

export const DEFAULT_RECONNECT_SECONDS = 300;

const FIRST_WAIT_MS = 250;
const LONGEST_WAIT_MS = 8000;
/** A probe pings every 10 seconds. A tunnel may die without closing either end. */
const SILENCE_MS = 35_000;
/** Some other process answers at the address now, so ours will not come back. */
const FINAL_FAILURES = ["wrong-token", "wrong-certificate", "protocol-too-old", "protocol-too-new"];

export interface FeedOptions {
  redial(): Promise<ProbeClient>;
  /** How long to keep trying after a loss. */
  reconnectSeconds: number;
  onEvent(event: RunEvent): void;
  onLost?(): void;
  /** The events that were missed have been passed on by then. */
  onRestored?(): void;
}

/** One process's events, each once and in order, over as many connections as that takes. */
export class Feed {
  /** Resolves when the process has ended or cannot be reached again, or after `close`. */
  readonly over: Promise<void>;
  /** Resolves when the events from before the first connection are through. */
  readonly caughtUp: Promise<void>;

  private readonly wanted = new AbortController();
  private hasEnded = false;
  /** Set if the process is on this machine, where its death can be told from a broken link. */
  private localPid?: number;

  constructor(
    public client: ProbeClient,
    private readonly options: FeedOptions,
  ) {
    this.caughtUp = this.subscribe(0);
    this.over = this.follow().finally(() => this.close());
    void poll(SILENCE_MS / 7, this.wanted.signal, async () => {
      const isSilent = performance.now() - this.client.heardAt > SILENCE_MS;
      if (isSilent && this.localPid === undefined) this.client.close();
    });
  }

  close(): void {
    this.wanted.abort();
    this.client.close();
  }

  private async follow(): Promise<void> {
    for (;;) {
      await this.client.closed;
      // Waiting first gives a killed process the time to be seen as gone.
      await this.wait(this.hasEnded ? 0 : FIRST_WAIT_MS);
      if (!this.mayReturn()) return;
      this.options.onLost?.();
      if (!(await this.reconnect())) return;
      this.options.onRestored?.();
    }
  }

  private async reconnect(): Promise<boolean> {
    const deadline = performance.now() + this.options.reconnectSeconds * 1000;
    for (let wait = FIRST_WAIT_MS; this.mayReturn() && performance.now() < deadline; wait *= 2) {
      try {
        const client = await this.options.redial();
        if (client.process !== this.client.process || this.wanted.signal.aborted) {
          client.close();
          return false;
        }
        const from = this.client.nextSeq;
        this.client = client;
        await this.subscribe(from);
        return true;
      } catch (error) {
        if (FINAL_FAILURES.includes(asFailure(error).code)) return false;
      }
      // With jitter, so that many ranks do not all knock at once.
      await this.wait(Math.min(wait, LONGEST_WAIT_MS) * (0.75 + Math.random() / 2));
    }
    return false;
  }

  private subscribe(from: number): Promise<void> {
    return this.client.subscribe(from, (event) => {
      if (event.type === "start") this.localPid = pidIfHere(event);
      this.hasEnded ||= event.type === "end";
      this.options.onEvent(event);
    });
  }

  private mayReturn(): boolean {
    const isDead = this.localPid !== undefined && !pidExists(this.localPid);
    return !(this.hasEnded || isDead || this.wanted.signal.aborted);
  }

  private async wait(ms: number): Promise<void> {
    await delay(ms, undefined, { signal: this.wanted.signal }).catch(() => {});
  }
}

/** A container may have this machine's name, and process ids of its own. */
function pidIfHere({ host, pid }: EventOf<"start">): number | undefined {
  return host === hostname() && pidExists(pid) ? pid : undefined;
}
