import { readdir, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { Failure } from "../../failure";
import { RECORD_SUFFIX } from "../../protocol/events";
import type { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import { Repeats } from "../../run/repeats";
import type { Status } from "../../run/run";
import type { ProbeClient } from "./client";
import { connectToEndpoint, readEndpoint } from "./endpoints";
import { RecordFile } from "./record-file";
import type { RunSource } from "./source";

/** Well under any limit on open files, and enough to hide the latency of a network file system. */
const FILES_AT_ONCE = 16;

/** A run, followed through the records in its folder. */
export class RunFolder implements RunSource {
  readonly attachTo: { runDir: string };
  private records = new Map<string, RecordFile>();
  private byProcess = new Map<ProcessState, RecordFile>();
  private readonly repeats = new Repeats();
  private refreshing?: Promise<boolean>;

  /** `key` is the folder's absolute path. With `onlyRecord`, the other records are ignored. */
  constructor(
    readonly key: string,
    private readonly onlyRecord?: string,
  ) {
    this.attachTo = { runDir: key };
  }

  /** Reads a run folder or one record, and fails if there is nothing in it to show. */
  static async read(path: string): Promise<RunFolder> {
    const target = resolve(path);
    const found = await stat(target).catch(({ code }: NodeJS.ErrnoException) => {
      const cause = code === "ENOENT" ? "does not exist" : `cannot be read (${code})`;
      throw new Failure("not-found", `${path} ${cause}. Give a run's folder, or a record in one.`);
    });
    const run = found.isDirectory()
      ? new RunFolder(target)
      : new RunFolder(dirname(target), target);
    await run.refresh();
    if (run.processes.length > 0) return run;

    const [problem] = run.problems;
    if (problem && !["record-damaged", "record-cut"].includes(problem.code)) {
      throw new Failure(problem.code, problem.message);
    }
    throw new Failure(
      "no-record",
      `${path} holds no run record with a whole event in it. Records are the *${RECORD_SUFFIX} files in the folder given to --dir, or in a folder under .ulpscope/runs.`,
    );
  }

  get processes(): ProcessState[] {
    return [...this.byProcess.keys()].filter(({ revision }) => revision > 0);
  }

  get problems(): Problem[] {
    return [...this.records.values()].flatMap(({ problems }) => problems);
  }

  statusOf(process: ProcessState): Status {
    return this.byProcess.get(process)?.status ?? "silent";
  }

  refresh(): Promise<boolean> {
    this.refreshing ??= this.catchUp().finally(() => {
      this.refreshing = undefined;
    });
    return this.refreshing;
  }

  async connect(process: ProcessState): Promise<ProbeClient> {
    const record = this.byProcess.get(process);
    if (!record) throw new Failure("not-found", `${process.id} is no longer in ${this.key}.`);
    return connectToEndpoint(await readEndpoint(record.endpointFile));
  }

  dispose(): void {}

  private async catchUp(): Promise<boolean> {
    const records = (await this.recordPaths()).map(
      (path) => this.records.get(path) ?? new RecordFile(path, this.repeats),
    );
    let changed = records.length !== this.records.size;
    const waiting = records.values();
    const readInTurn = async () => {
      for (const record of waiting) if (await record.refresh()) changed = true;
    };
    await Promise.all(Array.from({ length: FILES_AT_ONCE }, readInTurn));
    this.records = new Map(records.map((record) => [record.path, record]));
    this.byProcess = new Map(records.map((record) => [record.process, record]));
    return changed;
  }

  private async recordPaths(): Promise<string[]> {
    if (this.onlyRecord) return [this.onlyRecord];
    try {
      const names = (await readdir(this.key)).filter((name) => name.endsWith(RECORD_SUFFIX));
      return names.sort().map((name) => join(this.key, name));
    } catch (error) {
      // A network file system that stumbles must not make us forget the run.
      return (error as NodeJS.ErrnoException).code === "ENOENT" ? [] : [...this.records.keys()];
    }
  }
}
