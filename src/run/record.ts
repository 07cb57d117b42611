// Turns the text of a run record into events. Whatever is wrong with one line costs only that line.
import * as v from "valibot";
import {
  type EventOf,
  EventSchema,
  KNOWN_EVENT_TYPES,
  RECORD_FORMAT,
  type RunEvent,
} from "../protocol/events";
import { counted } from "../protocol/format";
import { redactFields } from "../protocol/redact";
import { Repeats } from "./repeats";

/** Part of a run that could not be read. The rest of the run is still good. */
export interface Problem {
  code: string;
  message: string;
}

/** In UTF-16 units. A file with longer lines is no record, and must not fill the memory. */
const LONGEST_LINE = 2 ** 26;

/** Beyond this, parsing every rank's layer ranges would take most of the time. */
export const LARGE_JOB_RANKS = 64;
/** A history has 64 columns, so past this many characters of ranges, a sample of them fills it. */
const MEASURES_IN_FULL = 2 ** 22;
const MEASURES_SAMPLED_EVERY = 32;
const MEASURES_HEAD = /^\{"type":"layers",[^[]*"model":("(?:[^"\\]|\\.)*")/;

const EnvelopeSchema = v.object({ type: v.string() });
const FormatSchema = v.object({ type: v.literal("start"), format: v.number() });

/** "unknown" is an event type from a later release, which readers pass over. */
export function parseEvent(json: unknown): RunEvent | "unknown" | "damaged" {
  const plain = plainStep(json) ?? plainPace(json);
  if (plain) return plain;
  const parsed = v.safeParse(EventSchema, json);
  // An earlier probe may have recorded secrets, so they are also hidden as events are read.
  if (parsed.success) return isBulky(parsed.output) ? parsed.output : redactFields(parsed.output);
  return v.is(EnvelopeSchema, json) && !KNOWN_EVENT_TYPES.has(json.type) ? "unknown" : "damaged";
}

/** These hold no free text, and copying them would slow the reading of a large record. */
function isBulky({ type }: RunEvent): boolean {
  return type === "step" || type === "layers" || type === "model" || type === "backfill";
}

/**
 * Nearly every line is a step with finite numbers, and the schema takes five times as long as
 * `JSON.parse`. Whatever this does not accept goes to the schema, which a test compares it with.
 */
function plainStep(json: unknown): EventOf<"step"> | undefined {
  const it = json as Record<string, unknown> | null;
  if (it?.type !== "step") return undefined;
  if (it.optimizer === undefined) it.optimizer = 0;
  const isPlain =
    isCount(it.seq) &&
    isCount(it.step) &&
    isCount(it.optimizer) &&
    typeof it.time === "number" &&
    it.skipped === undefined &&
    isNumberOrAbsent(it.loss) &&
    isNumberOrAbsent(it.gradNorm) &&
    isNumberOrAbsent(it.unclippedGradNorm) &&
    isNumberOrAbsent(it.leftOutGradNorm) &&
    isNumberOrAbsent(it.lossScale) &&
    isNumberOrAbsent(it.learningRate) &&
    isNumberOrAbsent(it.attentionLogit) &&
    it.gradientShares === undefined;
  if (!isPlain) return undefined;
  it.skipped = false;
  return it as EventOf<"step">;
}

/** The next most common line, in a large job. */
function plainPace(json: unknown): EventOf<"pace"> | undefined {
  const it = json as Record<string, unknown> | null;
  if (it?.type !== "pace") return undefined;
  const isPlain =
    [it.seq, it.step, it.steps].every(isCount) &&
    [it.time, it.optimizer, it.between, it.forward, it.backward].every(Number.isFinite) &&
    isNumberOrAbsent(it.exchange);
  return isPlain ? (it as EventOf<"pace">) : undefined;
}

function isCount(value: unknown): boolean {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

function isNumberOrAbsent(value: unknown): boolean {
  return value === undefined || typeof value === "number";
}

/** Takes a record in pieces of any size, as it is read or as it grows. */
export class RecordParser {
  private unfinishedLine = "";
  private lineCount = 0;
  private damage?: { firstLine: number; lines: number };
  private foreignFormat?: number;
  private defersMeasures = false;
  private measuresLength = 0;
  /** By model, how many were deferred since the last that was parsed. */
  private readonly deferred = new Map<string, number>();

  /**
   * `name` is what messages call the record. `onDeferred` gets `layers` events unparsed, as few of
   * them are ever looked at: all from the ranks above 0 of a large job, and most of a long run's.
   * The records of one run share their `repeats`.
   */
  constructor(
    private readonly name: string,
    private readonly onDeferred?: (
      model: string,
      parse: () => RunEvent | string,
      step: number,
    ) => void,
    private readonly repeats = new Repeats(),
  ) {}

  /** Returns the events of the lines that `text` completes. */
  push(text: string): RunEvent[] {
    const lines = (this.unfinishedLine + text).split("\n");
    this.unfinishedLine = lines.pop() ?? "";
    if (this.unfinishedLine.length > LONGEST_LINE) this.unfinishedLine = "?";
    const events: RunEvent[] = [];
    for (const line of lines) {
      this.lineCount++;
      if (line.startsWith('{"type":"layers"') && this.defer(line)) continue;
      const event = this.parseLine(line);
      if (event) events.push(event);
      // The ranges that show a fault follow its finding.
      if (event?.type === "finding") this.deferred.clear();
      if (event?.type === "start") {
        this.defersMeasures = event.rank > 0 && event.worldSize > LARGE_JOB_RANKS;
      }
    }
    return events;
  }

  /** Counts a line that the caller has read in its own way. */
  skipLine(): void {
    this.lineCount++;
  }

  /** While its writer runs, a last line without a newline is not cut short, only unfinished. */
  problems({ stillWritten }: { stillWritten: boolean }): Problem[] {
    if (this.foreignFormat !== undefined) return [this.formatProblem(this.foreignFormat)];
    const problems: Problem[] = [];
    if (this.damage) {
      const { firstLine, lines } = this.damage;
      const which = lines === 1 ? `Line ${firstLine}` : counted(lines, "line");
      const damaged = lines === 1 ? "is damaged" : `are damaged, from line ${firstLine} on`;
      problems.push({
        code: "record-damaged",
        message: `${which} of ${this.name} ${damaged}. Every other line was read.`,
      });
    }
    if (!stillWritten && this.unfinishedLine.trim() !== "") {
      problems.push({
        code: "record-cut",
        message: `${this.name} is cut short in line ${this.lineCount + 1}, as when a process is killed or a disk fills up. Everything before that line was read.`,
      });
    }
    return problems;
  }

  private defer(line: string): boolean {
    const [head = "", model] = MEASURES_HEAD.exec(line) ?? [];
    if (model === undefined || !this.onDeferred) return false;
    if (!this.defersMeasures && this.isSampled(model, line.length)) return false;
    // A copy, or the line would keep the whole piece that it was cut from in memory.
    const copy = ` ${line}`.trim();
    this.onDeferred(
      ` ${model}`.trim(),
      () => parseText(copy),
      Number(/"step":(\d+)/.exec(head)?.[1]),
    );
    return true;
  }

  private isSampled(model: string, length: number): boolean {
    this.measuresLength += length;
    if (this.measuresLength <= MEASURES_IN_FULL) return true;
    const count = ((this.deferred.get(model) ?? -1) + 1) % MEASURES_SAMPLED_EVERY;
    this.deferred.set(` ${model}`.trim(), count);
    return count === 0;
  }

  private parseLine(line: string): RunEvent | undefined {
    // `trim` takes a byte order mark and a carriage return too.
    const text = line.trim();
    if (text === "" || this.foreignFormat !== undefined) return undefined;

    const first = this.lineCount === 1 && parseJson(text);
    if (first && v.is(FormatSchema, first) && first.format !== RECORD_FORMAT) {
      // The same fields may mean something else there, so none of it is shown.
      this.foreignFormat = first.format;
      return undefined;
    }
    const event = this.repeats.parse(text, parseText);
    if (event === "damaged") {
      this.damage ??= { firstLine: this.lineCount, lines: 0 };
      this.damage.lines++;
    }
    return typeof event === "string" ? undefined : event;
  }

  private formatProblem(format: number): Problem {
    const clash = `${this.name} is in record format ${format}, and this Ulpscope reads format ${RECORD_FORMAT}.`;
    return format > RECORD_FORMAT
      ? { code: "record-too-new", message: `${clash} Update Ulpscope to read this newer record.` }
      : { code: "record-too-old", message: `${clash} Read it with the release that wrote it.` };
  }
}

function parseText(text: string): ReturnType<typeof parseEvent> {
  return parseEvent(parseJson(text));
}

/** Undefined, which no JSON text means, when `text` is not JSON. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
