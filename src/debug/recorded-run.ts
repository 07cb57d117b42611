import { join } from "node:path";
import type { RunSource } from "../node/run/source";
import { FileTail } from "../node/run/tail";
import { RECORD_SUFFIX } from "../protocol/events";
import { counted } from "../protocol/format";
import { describeProgress } from "../run/describe";
import type { ProcessState } from "../run/process";
import { RecordParser } from "../run/record";
import { currentRanks, isRunning } from "../run/run";
import type { Debuggee, DebuggeeListener, Thread } from "./debuggee";
import { failureStop } from "./failed-rank";
import { RecordedStops } from "./recorded-stops";
import { Stop } from "./stop/stop";

/** A run whose records are in `folder`. */
export type RunRecord = RunSource & { folder: string };

interface RecordedThread extends Thread {
  stop?: Stop;
}

/** A run's record as a read-only session. It stops at each fault in turn, and then at its end. */
export class RecordedRun implements Debuggee {
  readonly threads = new Map<number, RecordedThread>();
  private readonly ahead: { thread: RecordedThread; stop: Stop }[] = [];
  private hasBegun = false;

  private constructor(private readonly listener: DebuggeeListener) {}

  static async open(record: RunRecord, listener: DebuggeeListener): Promise<RecordedRun> {
    const run = new RecordedRun(listener);
    for (const process of record.processes) {
      run.add(process, await faultsOf(record, process));
      const isGone = record.statusOf(process) === "killed" || process.end;
      const failure = isGone && failureStop(process);
      if (failure && !failure.cause.isBystander) run.add(process, [failure]);
    }
    run.ahead.sort((a, b) => a.stop.event.time - b.stop.event.time);
    const faults = counted(run.ahead.length, "stop");
    const [first] = currentRanks(record.processes);
    if (first && run.ahead.at(-1)?.stop.event.reason !== "failure") {
      run.add(first, [endOf(first, record)]);
    }
    listener.say(
      `This is the record in ${record.key}, so it is read-only. It has ${faults} for faults, and Continue goes to the next.`,
    );
    for (const { message } of record.problems) listener.say(message);
    return run;
  }

  async setBreakpoints(): Promise<void> {
    if (this.hasBegun) return;
    this.hasBegun = true;
    for (const thread of this.threads.values()) this.listener.joined(thread);
    await this.resume();
  }

  async resume(): Promise<void> {
    for (const thread of this.threads.values()) {
      if (thread.stop) this.listener.resumed(thread);
      thread.stop = undefined;
    }
    const next = this.ahead.shift();
    if (!next) return this.listener.ended();
    const { thread, stop } = next;
    const { cause } = stop;
    await stop.begin();
    if (!stop.finding) stop.cause = cause;
    thread.stop = stop;
    this.listener.stopped(thread, stop);
  }

  /** The steps in between have no ranges to show. */
  step(): Promise<void> {
    return this.resume();
  }

  async pause(): Promise<void> {}
  async detach(): Promise<void> {}
  async terminate(): Promise<void> {}

  private add(process: ProcessState, stops: Stop[]): void {
    if (stops.length === 0) return;
    const known = [...this.threads.values()].find((it) => it.process === process);
    const thread = known ?? { threadId: this.threads.size + 1, process };
    this.threads.set(thread.threadId, thread);
    this.ahead.push(...stops.map((stop) => ({ thread, stop })));
  }
}

/** The folder keeps only the latest ranges, so a record with faults is read a second time. */
async function faultsOf(record: RunRecord, process: ProcessState): Promise<Stop[]> {
  if (process.findings.size === 0) return [];
  const name = process.id + RECORD_SUFFIX;
  const [parser, stops] = [new RecordParser(name), new RecordedStops(process.id)];
  await new FileTail(join(record.folder, name)).read((text) => {
    for (const event of parser.push(text)) stops.add(event);
  });
  return stops.finish();
}

function endOf(process: ProcessState, record: RunRecord): Stop {
  const { metrics, latestTime: time, start } = process;
  const status = record.statusOf(process);
  const frames = [{ name: "end of the record", file: start?.script, line: 1 }];
  const step = metrics.latestStep ?? 0;
  const stop = new Stop(process, { type: "stopped", seq: 0, time, reason: "end", step, frames });
  const state = isRunning(status) ? "so far" : `(${describeProgress(process, status)})`;
  stop.cause = { reason: "pause", description: `End of the record ${state}` };
  return stop;
}
