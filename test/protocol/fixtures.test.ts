// The probe's tests read the same files, which keeps the two languages in step.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import * as v from "valibot";
import { expect, test } from "vitest";
import { EventSchema, KNOWN_EVENT_TYPES, RECORD_SUFFIX } from "../../src/protocol/events";
import { toJson } from "../../src/protocol/json";
import { METHODS, type Method } from "../../src/protocol/wire";
import { fixtures } from "../paths";
import { sampleProcess } from "../run/sample";

interface Exchange {
  name: string;
  request: { method: string; params: unknown };
  result?: unknown;
  error?: string;
}

const exchanges: Exchange[] = JSON.parse(
  readFileSync(join(fixtures, "protocol", "wire.json"), "utf8"),
);
const events = readdirSync(join(fixtures, "protocol"))
  .filter((name) => name.endsWith(RECORD_SUFFIX))
  .flatMap((name) =>
    readFileSync(join(fixtures, "protocol", name), "utf8")
      .trimEnd()
      .split("\n"),
  )
  .map((line) => JSON.parse(line));

test.each(events)("event $seq, $type, passes through its schema with no field lost", (event) => {
  expect(JSON.parse(toJson(v.parse(EventSchema, event)))).toMatchObject(event);
});

test("the sample records have every type of event", () => {
  expect(new Set(events.map(({ type }) => type))).toEqual(KNOWN_EVENT_TYPES);
});

test("the sample record adds up to a stop, and then to a finished run", () => {
  const held = sampleProcess(14);
  expect(held.stopFinding).toMatchObject({ module: "blocks.0.down", count: 1 });

  const ended = sampleProcess();
  expect(ended.stop).toBeUndefined();
  expect(ended.end?.steps).toBe(4);
  expect([...ended.findings.values()].map(({ finding }) => finding.count)).toEqual([2]);
  expect(ended.metrics.optimizers.get(0)?.latest.loss).toBe(-Infinity);
});

test.each(exchanges)("the schemas agree with the probe on $name", ({ request, result, error }) => {
  expect(request.method in METHODS).toBe(error !== "unknown-method");
  if (error === "unknown-method") return;
  const schemas = METHODS[request.method as Method];
  expect(v.is(schemas.params, request.params)).toBe(error !== "invalid-params");
  if (!error) expect(v.parse(schemas.result, result)).toEqual(result);
});
