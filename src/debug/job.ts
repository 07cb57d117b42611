import { asFailure, Failure } from "../failure";
import type { Address } from "../node/run/address";
import { ProbeClient } from "../node/run/client";
import { connectToEndpoint, endpointFiles, readEndpoint } from "../node/run/endpoints";
import { RunFolder } from "../node/run/folder";
import { LaunchedTrainer, type LaunchPlan } from "../node/run/launch";
import { poll } from "../node/run/poll";
import { type Breakpoints, Rank, type RankListener } from "./rank";

const ENDPOINT_POLL_MS = 200;
/** How much of a trainer's last output a launch error quotes, in characters. */
const QUOTED_OUTPUT = 1500;

export interface JobListener extends RankListener {
  joined(rank: Rank): void;
  left(rank: Rank): void;
  /** A rank that could not be reached, while others could. */
  unreached(failure: Failure): void;
  output(text: string): void;
  ended(exitCode: number | undefined): void;
}

/** The ranks of one training job, as they come and go during a debug session. */
export class Job {
  /** By thread id. */
  readonly ranks = new Map<number, Rank>();

  private readonly triedEndpoints = new Set<string>();
  private readonly attached = new AbortController();
  private nextThreadId = 1;
  /** Unset until the editor has sent its configuration. */
  private breakpoints?: Breakpoints;
  private trainer?: Promise<LaunchedTrainer>;

  constructor(private readonly listener: JobListener) {}

  async attach(target: { runDir: string } | Address): Promise<void> {
    if ("url" in target) return this.adopt(await ProbeClient.connect(target));

    const failures = await this.connectNewRanks(target.runDir);
    if (this.nextThreadId === 1) throw failures[0] ?? (await nothingListens(target.runDir));
    for (const failure of failures) this.listener.unreached(failure);
    this.awaitLateRanks(target.runDir);
  }

  /** Resolves once the trainer's first rank is connected. */
  async launch(plan: LaunchPlan): Promise<void> {
    // Another job in the same folder is not ours to debug.
    for (const file of await endpointFiles(plan.runDir)) this.triedEndpoints.add(file);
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
      [failure] = await this.connectNewRanks(plan.runDir);
      if (failure || this.nextThreadId > 1 || this.attached.signal.aborted) starting.abort();
    });
    if (this.attached.signal.aborted) return;
    if (this.nextThreadId === 1) {
      // It would wait for an editor for ever.
      await trainer.terminate();
      throw failure ?? diedEarly(await trainer.exited, output);
    }
    void trainer.exited.then((exitCode) => this.end(exitCode));
    this.awaitLateRanks(plan.runDir);
  }

  setBreakpoints(breakpoints: Breakpoints): Promise<void> {
    this.breakpoints = breakpoints;
    return this.onEachRank((rank) => rank.arm(breakpoints));
  }

  /** A rank that leaves meanwhile is no error: the listener hears of that anyway. */
  async onEachRank(action: (rank: Rank) => Promise<void>): Promise<void> {
    await Promise.all([...this.ranks.values()].map((rank) => whileOpen(rank, action(rank))));
  }

  /** Leaves the job running. The probe ends a stop when its last debugger goes. */
  detach(): void {
    this.attached.abort();
    for (const { client } of this.ranks.values()) client.close();
  }

  /** Ends a trainer that we launched. One that we attached to is only left. */
  async terminate(): Promise<void> {
    // The editor follows every session with a `disconnect`, even one that has already let go.
    if (this.attached.signal.aborted) return;
    this.attached.abort();
    // Before detaching, or a held trainer would first write the faulty step.
    await (await this.trainer?.catch(() => undefined))?.terminate();
    this.detach();
  }

  private awaitLateRanks(runDir: string): void {
    void poll(ENDPOINT_POLL_MS * 5, this.attached.signal, async () => {
      for (const failure of await this.connectNewRanks(runDir)) this.listener.unreached(failure);
    });
  }

  private async connectNewRanks(runDir: string): Promise<Failure[]> {
    const files = (await endpointFiles(runDir)).filter((file) => !this.triedEndpoints.has(file));
    const outcomes = await Promise.allSettled(
      files.map(async (file) => {
        this.triedEndpoints.add(file);
        await this.adopt(await connectToEndpoint(await readEndpoint(file)));
      }),
    );
    return outcomes.flatMap((it) => (it.status === "rejected" ? asFailure(it.reason) : []));
  }

  private async adopt(client: ProbeClient): Promise<void> {
    const rank = new Rank(this.nextThreadId++, client, this.listener);
    await whileOpen(rank, rank.readHistory());
    if (this.attached.signal.aborted) return client.close();

    this.ranks.set(rank.threadId, rank);
    this.listener.joined(rank);
    void client.closed.then(() => this.drop(rank));
    if (this.breakpoints) await whileOpen(rank, rank.arm(this.breakpoints));
  }

  private drop(rank: Rank): void {
    this.ranks.delete(rank.threadId);
    if (this.attached.signal.aborted) return;
    this.listener.left(rank);
    // A launched job is over when its process exits, and has more to print until then.
    if (this.ranks.size === 0 && !this.trainer) this.end(rank.process.end?.exitCode);
  }

  private end(exitCode: number | undefined): void {
    if (this.attached.signal.aborted) return;
    this.detach();
    this.listener.ended(exitCode);
  }
}

function whileOpen(rank: Rank, request: Promise<void>): Promise<void> {
  return request.catch((error: unknown) => {
    if (rank.client.isOpen) throw error;
  });
}

async function nothingListens(runDir: string): Promise<Failure> {
  const { processes } = await RunFolder.read(runDir);
  return processes.every(({ end }) => end)
    ? new Failure(
        "run-ended",
        `The run in ${runDir} has ended, so there is nothing to attach to. Its findings are in the Ulpscope sidebar and in \`ulpscope report\`.`,
      )
    : new Failure(
        "no-endpoint",
        `${runDir} has no endpoint file, so no trainer of this run is listening. Its record can still be read.`,
      );
}

function diedEarly(exitCode: number, output: string): Failure {
  const said = output.trim() ? `Its last output:\n\n${output.trim()}` : "It printed nothing.";
  return new Failure(
    "trainer-exited",
    `The trainer exited with code ${exitCode} before Ulpscope could attach. Check "python", "program" and "args" in the launch configuration. ${said}`,
  );
}
