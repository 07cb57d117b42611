import { readFile, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { RECORD_SUFFIX } from "../../protocol/events";
import { PULSE_SUFFIX } from "../../protocol/incident-events";
import { ENDPOINT_SUFFIX } from "../../protocol/wire";
import { FullRecord } from "../../run/compare/full-record";
import { takeRoutineSteps } from "../../run/compare/routine-steps";
import { ProcessState } from "../../run/process";
import { hasDump, parseLastWords, parsePulse } from "../../run/pulse";
import { type Problem, RecordParser } from "../../run/record";
import type { Repeats } from "../../run/repeats";
import { isRunning, type Status } from "../../run/run";
import { type Life, Liveness } from "./liveness";
import { FileTail } from "./tail";

/** One version of a record, read into a process. */
class Reading {
  readonly parser: RecordParser;
  private readonly tail: FileTail;

  constructor(
    path: string,
    public process: ProcessState,
    repeats: Repeats,
  ) {
    this.tail = new FileTail(path);
    this.parser = new RecordParser(
      basename(path),
      (...it) => this.process.deferMeasures(...it),
      repeats,
    );
  }

  catchUp(): ReturnType<FileTail["read"]> {
    const onText = (text: string) => {
      for (const event of this.parser.push(text)) this.process.apply(event);
    };
    const { full } = this.process;
    const rest = { onText, onTaken: () => this.parser.skipLine() };
    const read = () => this.tail.read(full ? (text) => takeRoutineSteps(text, full, rest) : onText);
    // On NFS, a file that is replaced while we have it open goes stale.
    return read().catch((error) => (error.code === "ESTALE" ? read() : Promise.reject(error)));
  }
}

/** One process, followed through its record. */
export class RecordFile {
  readonly process: ProcessState;

  private reading: Reading;
  private readonly liveness = new Liveness();
  private life: Life = "unknown";
  private readError?: string;
  private pulseText = "";
  private lastWordsText = "";

  constructor(
    readonly path: string,
    private readonly repeats: Repeats,
    inFull = false,
  ) {
    this.process = new ProcessState(
      basename(path, RECORD_SUFFIX),
      inFull ? new FullRecord() : undefined,
    );
    this.reading = new Reading(path, this.process, repeats);
  }

  get endpointFile(): string {
    return join(dirname(this.path), this.process.id + ENDPOINT_SUFFIX);
  }

  private get pulseFile(): string {
    return join(dirname(this.path), this.process.id + PULSE_SUFFIX);
  }

  get status(): Status {
    if (this.process.end) return "finished";
    if (this.life === "alive") return this.process.stop ? "stopped" : "live";
    return this.life === "dead" ? "killed" : "silent";
  }

  get problems(): Problem[] {
    const problems = this.reading.parser.problems({ stillWritten: isRunning(this.status) });
    if (!this.readError) return problems;
    const message = `Could not read ${this.path} (${this.readError}).`;
    return [...problems, { code: "record-unreadable", message }];
  }

  /** Resolves to whether anything changed. */
  async refresh(): Promise<boolean> {
    const before = this.fingerprint();
    await this.read();
    if (!this.process.end) {
      const life = await this.liveness.check(this.process, this.endpointFile);
      // It may have ended in good order since we read. `life` is set last, so none sees it killed.
      if (life === "dead" && this.life !== "dead") await this.read();
      const hasLastWords = this.process.pulse?.exitCode !== undefined || hasDump(this.pulseText);
      if (life !== "alive" || hasLastWords) await this.hearLastWords();
      this.life = life;
    }
    return this.fingerprint() !== before;
  }

  private fingerprint(): string {
    return `${this.process.revision} ${this.status} ${this.problems.length}`;
  }

  private async read(): Promise<void> {
    const readBefore = this.process.revision > 0;
    try {
      const outcome = await this.reading.catchUp();
      if (outcome === "replaced") await this.readAgain();
      if (outcome !== "same" && readBefore) this.liveness.heard();
      this.readError = undefined;
    } catch (error) {
      this.readError = (error as NodeJS.ErrnoException).code ?? String(error);
    }
    if (this.process.start && !this.process.end) await this.readPulse();
  }

  /** From the start, so that a follower holds no more than the thinned record does. */
  private async readAgain(): Promise<void> {
    const { id, full } = this.process;
    const reading = new Reading(
      this.path,
      new ProcessState(id, full && new FullRecord()),
      this.repeats,
    );
    if ((await reading.catchUp()) === "replaced") return;
    this.process.become(reading.process);
    reading.process = this.process;
    this.reading = reading;
    this.lastWordsText = "";
  }

  private async readPulse(): Promise<void> {
    this.pulseText = await readFile(this.pulseFile, "latin1").catch(() => "");
    const before = this.process.pulse;
    this.process.hearPulse(parsePulse(this.pulseText));
    if (before && this.process.pulse !== before) this.liveness.heard();
  }

  private async hearLastWords(): Promise<void> {
    if (this.pulseText === this.lastWordsText) return;
    this.lastWordsText = this.pulseText;
    const file = await stat(this.pulseFile).catch(() => undefined);
    this.process.hearLastWords(parseLastWords(this.pulseText, file && file.mtimeMs / 1000));
  }
}
