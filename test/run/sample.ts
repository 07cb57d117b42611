// The sample record that both languages' tests read, and ways to vary it.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import * as v from "valibot";
import { EventSchema } from "../../src/protocol/events";
import { ProcessState } from "../../src/run/process";
import { fixtures, scratch } from "../paths";

export const SAMPLE_PATH = join(fixtures, "protocol", "format-1.ulpscope.jsonl");
export const SAMPLE = readFileSync(SAMPLE_PATH, "utf8");
export const SAMPLE_LINES = SAMPLE.trimEnd().split("\n");

/** The sample's first `lines` lines, with some fields of its `start` event changed. */
export function sampleWith(start: object, lines = SAMPLE_LINES.length): string {
  const [first = "", ...rest] = SAMPLE_LINES.slice(0, lines);
  return `${[JSON.stringify({ ...JSON.parse(first), ...start }), ...rest].join("\n")}\n`;
}

/** A new folder with these files in it. */
export function folderWith(files: Record<string, string | Uint8Array>): string {
  const folder = scratch();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), content);
  }
  return folder;
}

/** A process that has seen `events`, which need no `seq` or `time`. */
export function processOf(events: object[], id = "p"): ProcessState {
  const process = new ProcessState(id);
  for (const [seq, event] of events.entries()) {
    process.apply(v.parse(EventSchema, { seq, time: seq, ...event }));
  }
  return process;
}

export function sampleProcess(lines?: number): ProcessState {
  return processOf(SAMPLE_LINES.slice(0, lines).map((line) => JSON.parse(line)));
}
