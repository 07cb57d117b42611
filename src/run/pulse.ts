// Reads a pulse file: where a process was, its latest thinned steps, and its stack as it died.
import * as v from "valibot";
import type { EventOf } from "../protocol/events";
import { type Pulse, PulseSchema } from "../protocol/incident-events";
import { parseEvent, parseJson } from "./record";

/** What Python's `faulthandler` wrote. */
export interface Dump {
  signal: string;
  file?: string;
  line?: number;
  /** When the file was last written, on its file system's clock. */
  writtenAt?: number;
}

export interface LastWords {
  pulse?: Pulse;
  /** Oldest first. */
  steps: EventOf<"step">[];
  dump?: Dump;
}

const FATAL_SIGNALS: Record<string, string> = {
  Aborted: "SIGABRT",
  "Segmentation fault": "SIGSEGV",
  "Bus error": "SIGBUS",
  "Illegal instruction": "SIGILL",
  "Floating point exception": "SIGFPE",
  "Floating-point exception": "SIGFPE",
};
const FATAL_HEADING = /^(?:Fatal Python error|Windows fatal exception): (.+?)\r?$/m;
const NOT_THE_SCRIPT =
  /^<|[\\/](site|dist)-packages[\\/]|[\\/]lib[\\/]python3|[\\/]ulpscope[\\/](\w+[\\/])?\w+\.py$/;

/** Undefined for a line that was read while it was being overwritten. */
export function parsePulse(text: string): Pulse | undefined {
  const parsed = v.safeParse(PulseSchema, parseJson(text.split("\n", 1)[0]?.trim() ?? ""));
  if (!parsed.success) return undefined;
  // Two threads write the time, and the slower may have the last word.
  return { ...parsed.output, time: Math.max(parsed.output.time, parsed.output.since) };
}

export function parseLastWords(text: string, writtenAt?: number): LastWords {
  const steps = text
    .split("\n")
    .slice(1)
    .filter((line) => line.startsWith("{"))
    .map((line) => parseEvent(parseJson(line)))
    .filter((event) => typeof event !== "string" && event.type === "step")
    .sort((a, b) => a.time - b.time || a.step - b.step || a.optimizer - b.optimizer);
  const dump = parseDump(text);
  return { pulse: parsePulse(text), steps, dump: dump && { ...dump, writtenAt } };
}

export function hasDump(text: string): boolean {
  // SIGTERM is the one signal for which the probe asks for a stack with no heading.
  return FATAL_HEADING.test(text) || text.includes("\nStack (most recent call first)");
}

function parseDump(text: string): Dump | undefined {
  if (!hasDump(text)) return undefined;
  const fatal = FATAL_HEADING.exec(text)?.[1];
  const signal = fatal
    ? (Object.hasOwn(FATAL_SIGNALS, fatal) && FATAL_SIGNALS[fatal]) || fatal
    : "SIGTERM";

  const frames = [...text.matchAll(/^ {2}File "(.+)", line (\d+) in /gm)];
  const [, file, line] = frames.find(([, path = ""]) => !NOT_THE_SCRIPT.test(path)) ?? [];
  return file === undefined ? { signal } : { signal, file: unescaped(file), line: Number(line) };
}

/** `faulthandler` writes only ASCII. A backslash in a Windows path stays as it is. */
function unescaped(path: string): string {
  if (!path.startsWith("/")) return path;
  return path.replace(/\\(x[\da-f]{2}|u[\da-f]{4}|U00(0[\da-f]|10)[\da-f]{4})/g, (_, code) =>
    String.fromCodePoint(Number.parseInt(code.slice(1), 16)),
  );
}
