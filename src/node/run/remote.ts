import { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import type { Status } from "../../run/run";
import { separateRuns } from "../../run/separate-runs";
import { type Address, addressKey } from "./address";
import { ProbeClient } from "./client";
import { DEFAULT_RECONNECT_SECONDS, Feed } from "./feed";
import { otherRanks } from "./other-ranks";
import { poll } from "./poll";
import type { RunSource } from "./source";

const RANKS_POLL_MS = 2000;

interface Followed {
  address: Address;
  feed: Feed;
  isOver: boolean;
}

/** A run that is known only by one rank's address, followed over connections that just watch. */
export class RemoteRun implements RunSource {
  readonly key: string;
  private readonly followed = new Map<ProcessState, Followed>();
  private readonly wanted = new AbortController();
  private seen = "";
  private own = { revisions: 0, processes: [] as ProcessState[] };

  private constructor(readonly attachTo: Address) {
    this.key = addressKey(attachTo.url);
  }

  static async connect(address: Address): Promise<RemoteRun> {
    const run = new RemoteRun(address);
    try {
      const { feed } = await run.follow(address);
      const leading = new AbortController();
      void feed.over.then(() => leading.abort());
      void poll(RANKS_POLL_MS, leading.signal, () => run.followOthers());
      return run;
    } catch (error) {
      run.dispose();
      throw error;
    }
  }

  /** The probe lists every process in its folder, those of other runs included. */
  get processes(): ProcessState[] {
    const heard = [...this.followed.keys()].filter(({ revision }) => revision > 0);
    const revisions = heard.reduce((sum, { revision }) => sum + revision, 0);
    if (this.own.revisions !== revisions) {
      const processes = separateRuns(heard).find((run) => run.some((it) => it === heard[0]));
      this.own = { revisions, processes: processes ?? [] };
    }
    return [...this.own.processes];
  }

  get problems(): Problem[] {
    const silent = this.processes.find((it) => this.statusOf(it) === "silent");
    const lost = silent && this.followed.get(silent);
    if (!lost) return [];
    const advice = lost.isOver
      ? "If the trainer is still running, attach again to see the rest."
      : "Reconnecting.";
    const message = `The connection to ${lost.feed.client.host} was lost. ${advice}`;
    return [{ code: "connection-lost", message }];
  }

  statusOf(process: ProcessState): Status {
    if (process.end) return "finished";
    // From here, a dead tunnel and a dead trainer look the same.
    if (!this.followed.get(process)?.feed.client.isOpen) return "silent";
    return process.stop ? "stopped" : "live";
  }

  async refresh(): Promise<boolean> {
    const before = this.seen;
    this.seen = [...this.followed]
      .map(([{ revision }, { feed, isOver }]) => `${revision} ${feed.client.isOpen} ${isOver}`)
      .join();
    return this.seen !== before;
  }

  connect(process: ProcessState): Promise<ProbeClient> {
    return ProbeClient.connect(this.followed.get(process)?.address ?? this.attachTo);
  }

  dispose(): void {
    this.wanted.abort();
    for (const { feed } of this.followed.values()) feed.close();
  }

  private async followOthers(): Promise<void> {
    const known = new Set([...this.followed.keys()].map(({ id }) => id));
    const fresh = (await otherRanks(this.attachTo)).filter(({ process }) => !known.has(process));
    await Promise.allSettled(fresh.map((address) => this.follow(address)));
  }

  private async follow(address: Address): Promise<Followed> {
    const redial = () => ProbeClient.connect(address);
    const client = await redial();
    const process = new ProcessState(client.process);
    const feed = new Feed(client, {
      redial,
      reconnectSeconds: DEFAULT_RECONNECT_SECONDS,
      onEvent: (event) => process.apply(event),
    });
    const followed = { address, feed, isOver: false };
    this.followed.set(process, followed);
    void feed.over.then(() => Object.assign(followed, { isOver: true }));
    if (this.wanted.signal.aborted) feed.close();
    await feed.caughtUp;
    return followed;
  }
}
