import { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import type { Status } from "../../run/run";
import { type Address, addressKey } from "./address";
import { ProbeClient } from "./client";
import type { RunSource } from "./source";

/** A run that is known only by its address, followed over a connection that just watches. */
export class RemoteRun implements RunSource {
  readonly key: string;
  readonly processes: [ProcessState];
  private seen = "";

  private constructor(
    readonly attachTo: Address,
    private readonly client: ProbeClient,
  ) {
    this.key = addressKey(attachTo.url);
    this.processes = [new ProcessState(client.process)];
  }

  static async connect(address: Address): Promise<RemoteRun> {
    const run = new RemoteRun(address, await ProbeClient.connect(address));
    try {
      await run.client.subscribe(0, (event) => run.processes[0].apply(event));
      return run;
    } catch (error) {
      run.dispose();
      throw error;
    }
  }

  get problems(): Problem[] {
    if (this.statusOf(this.processes[0]) !== "silent") return [];
    const message = `The connection to ${this.client.host} was lost. If the trainer is still running, attach again to see the rest.`;
    return [{ code: "connection-lost", message }];
  }

  statusOf(process: ProcessState): Status {
    if (process.end) return "finished";
    // From here, a dead tunnel and a dead trainer look the same.
    if (!this.client.isOpen) return "silent";
    return process.stop ? "stopped" : "live";
  }

  async refresh(): Promise<boolean> {
    const before = this.seen;
    this.seen = `${this.processes[0].revision} ${this.client.isOpen}`;
    return this.seen !== before;
  }

  connect(): Promise<ProbeClient> {
    return ProbeClient.connect(this.attachTo);
  }

  dispose(): void {
    this.client.close();
  }
}
