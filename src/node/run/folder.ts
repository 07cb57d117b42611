import { readdir, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { Failure } from "../../failure";
import { RECORD_SUFFIX } from "../../protocol/events";
import { counted } from "../../protocol/format";
import type { ProcessState } from "../../run/process";
import type { Problem } from "../../run/record";
import { Repeats } from "../../run/repeats";
import type { Status } from "../../run/run";
import { separateRuns } from "../../run/separate-runs";
import type { ProbeClient } from "./client";
import { EarlierRun } from "./earlier-run";
import { connectToEndpoint, readEndpoint } from "./endpoints";
import { RecordFile } from "./record-file";
import type { RunSource } from "./source";

/** Well under any limit on open files, and enough to hide the latency of a network file system. */
const FILES_AT_ONCE = 16;

/** The latest run in a folder, followed through its records. */
export class RunFolder implements RunSource {
  readonly attachTo: { runDir: string };
  private records = new Map<string, RecordFile>();
  private byProcess = new Map<ProcessState, RecordFile>();
  private runs: ProcessState[][] = [];
  private earlierRuns: EarlierRun[] = [];
  private readonly repeats = new Repeats();
  private refreshing?: Promise<boolean>;

  /** `key` is the folder's absolute path. With `onlyRecord`, the other records are ignored. */
  constructor(
    readonly key: string,
    private readonly onlyRecord?: string,
    private readonly inFull = false,
  ) {
    this.attachTo = { runDir: key };
  }

  /** Reads a run folder or one record, and fails if there is nothing in it to show. */
  static async read(path: string, { inFull = false } = {}): Promise<RunFolder> {
    const target = resolve(path);
    const found = await stat(target).catch(({ code }: NodeJS.ErrnoException) => {
      const cause = code === "ENOENT" ? "does not exist" : `cannot be read (${code})`;
      throw new Failure("not-found", `${path} ${cause}. Give a run's folder, or a record in one.`);
    });
    const run = found.isDirectory()
      ? new RunFolder(target, undefined, inFull)
      : new RunFolder(dirname(target), target, inFull);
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
    return [...(this.runs.at(-1) ?? [])];
  }

  /** A record that has no readable event may be this run's, so its problems count too. */
  get problems(): Problem[] {
    const earlier = new Set(this.runs.slice(0, -1).flat());
    return this.problemsOf([...this.byProcess.keys()].filter((it) => !earlier.has(it)));
  }

  get folder(): string {
    return this.key;
  }

  /** The runs that used this folder before, oldest first. */
  get earlier(): readonly EarlierRun[] {
    return this.earlierRuns;
  }

  /** The run with this number, from 1. Without one, the latest. */
  numbered(number: number | undefined): RunFolder | EarlierRun {
    const run = number === undefined ? this : [...this.earlier, this][number - 1];
    if (run) return run;
    const held = counted(this.runs.length, "run");
    throw new Failure(
      "not-found",
      `${this.key} holds ${held}, numbered from 1, and no run ${number}.`,
    );
  }

  problemsOf(processes: readonly ProcessState[]): Problem[] {
    return processes.flatMap((process) => this.byProcess.get(process)?.problems ?? []);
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
      (path) => this.records.get(path) ?? new RecordFile(path, this.repeats, this.inFull),
    );
    let changed = records.length !== this.records.size;
    const waiting = records.values();
    const readInTurn = async () => {
      for (const record of waiting) if (await record.refresh()) changed = true;
    };
    await Promise.all(Array.from({ length: FILES_AT_ONCE }, readInTurn));
    this.records = new Map(records.map((record) => [record.path, record]));
    this.byProcess = new Map(records.map((record) => [record.process, record]));
    if (changed) this.separate();
    return changed;
  }

  private separate(): void {
    this.runs = separateRuns([...this.byProcess.keys()].filter(({ revision }) => revision > 0));
    this.earlierRuns = this.runs.slice(0, -1).map((processes, index) => {
      const run = this.earlierRuns[index] ?? new EarlierRun(this, index + 1);
      run.processes = processes;
      return run;
    });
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
