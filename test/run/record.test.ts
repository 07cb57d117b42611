import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Metrics } from "../../src/run/metrics";
import { ProcessState } from "../../src/run/process";
import { RecordParser } from "../../src/run/record";
import { Repeats } from "../../src/run/repeats";
import { MOST_POINTS } from "../../src/run/series";
import { MOST_STEPS_HELD } from "../../src/run/step-table";
import { SAMPLE, SAMPLE_LINES, sampleWith } from "./sample";

function read(...pieces: string[]) {
  const parser = new RecordParser("r.jsonl");
  const events = pieces.flatMap((piece) => parser.push(piece));
  return { events, problems: parser.problems({ stillWritten: false }) };
}

const whole = read(SAMPLE);
const withLine = (line: string) => `${SAMPLE_LINES.toSpliced(3, 0, line).join("\n")}\n`;

describe("a record", () => {
  test("reads the same however it is split", () => {
    fc.assert(
      fc.property(fc.nat(SAMPLE.length), (at) => {
        expect(read(SAMPLE.slice(0, at), SAMPLE.slice(at))).toEqual(whole);
      }),
    );
  });

  test("cut anywhere, keeps every whole line and says that it was cut", () => {
    fc.assert(
      fc.property(fc.integer({ min: 1, max: SAMPLE.length }), (at) => {
        const text = SAMPLE.slice(0, at);
        const { events, problems } = read(text);
        expect(events).toEqual(whole.events.slice(0, text.split("\n").length - 1));
        expect(problems.map(({ code }) => code)).toEqual(text.endsWith("\n") ? [] : ["record-cut"]);
      }),
    );
  });

  test("is not called cut while it is being written", () => {
    const parser = new RecordParser("r.jsonl");
    parser.push(SAMPLE.slice(0, -10));
    expect(parser.problems({ stillWritten: true })).toEqual([]);
  });

  test("may have a byte order mark, CRLF and blank lines", () => {
    expect(read(`\ufeff${SAMPLE.replaceAll("\n", "\r\n")}\r\n`)).toEqual(whole);
  });

  test("may hold event types from a later release", () => {
    expect(read(withLine('{"type":"eclipse","seq":3,"time":1}'))).toEqual(whole);
  });

  test.each(["{oops", "null", "[]", '{"type":"step","seq":3,"time":1,"step":"two"}'])(
    "loses only the damaged line %s",
    (line) => {
      expect(read(withLine(line))).toEqual({
        events: whole.events,
        problems: [
          {
            code: "record-damaged",
            message: "Line 4 of r.jsonl is damaged. Every other line was read.",
          },
        ],
      });
    },
  );

  test("in a newer format is not guessed at", () => {
    const { events, problems } = read(sampleWith({ format: 2 }));
    expect(events).toEqual([]);
    expect(problems).toEqual([
      { code: "record-too-new", message: expect.stringMatching(/format 2.*Update Ulpscope/) },
    ]);
  });
});

test("ranks that repeat each other share one model, and keep their own numbers and times", () => {
  const repeats = new Repeats();
  const model = (seq: number, time: unknown, count: unknown) => {
    const layers = [{ module: "", class: "Net", parameterCount: count }];
    const line = `${JSON.stringify({ type: "model", seq, time, model: "Net", layers })}\n`;
    const [event] = new RecordParser("r.jsonl", undefined, repeats).push(line);
    expect(event).toEqual(read(line).events[0]);
    return event?.type === "model" ? event : undefined;
  };
  const first = model(1, 10, 4);
  expect(first?.layers).toHaveLength(1);
  expect(model(2, 11.5, 4)?.layers).toBe(first?.layers);
  expect(model(3, 12, 5)?.layers).not.toEqual(first?.layers);
  expect([model(4, "late", 4), model(5, 13, "many"), model(6, 14, "many")]).toEqual([
    undefined,
    undefined,
    undefined,
  ]);
});

test("a long run's ranges are sampled, but not its latest or those that show a fault", () => {
  const process = new ProcessState("p");
  const parser = new RecordParser("r.jsonl", (...it) => process.deferMeasures(...it));
  const layers = [{ module: "m".repeat(2 ** 18), inputs: [], outputs: [] }];
  const ranges = (step: number) =>
    JSON.stringify({ type: "layers", seq: step, time: 0, step, model: "Net", layers });
  const lines = Array.from({ length: 60 }, (_, step) => ranges(step));
  lines.splice(55, 0, SAMPLE_LINES.find((line) => line.includes('"type":"finding"')) ?? "");
  const parsed = parser.push(`${lines.join("\n")}\n`).filter((it) => it.type === "layers");
  expect(parsed.map(({ step }) => step).slice(14)).toEqual([14, 15, 47, 55]);
  expect(process.measures.get("Net")?.step).toBe(59);

  // This piece ends in one that is parsed, which those that were put off must not replace.
  const more = Array.from({ length: 28 }, (_, index) => ranges(60 + index));
  for (const event of parser.push(`${more.join("\n")}\n`)) process.apply(event);
  expect(process.measures.get("Net")?.step).toBe(87);
});

test("steps that keep coming take bounded memory, and the latest and a skip stay", () => {
  const metrics = new Metrics();
  for (let step = 0; step < 400_000; step++) {
    const loss = step === 1234 ? 99 : 1;
    metrics.add({
      type: "step",
      seq: step,
      time: step,
      step,
      optimizer: 0,
      loss,
      skipped: step === 777,
    });
  }
  const { table, optimizers } = metrics;
  const line = optimizers.get(0)?.loss.thinned(Infinity);
  expect(table.length).toBeLessThanOrEqual(MOST_STEPS_HELD);
  expect(line?.steps.length).toBeLessThanOrEqual(MOST_POINTS);
  expect(line?.steps).toEqual(expect.arrayContaining([512, 1024, 399_872]));
  expect(line?.steps[line.values.indexOf(99)]).toBe(1234);
  expect([...table.skipped].map((row) => table.steps[row])).toEqual([777]);
  expect(table.steps.at(-100_000)).toBe(300_000);
  expect(table.beganAt(5001, Infinity)).toBeCloseTo(5001);
});

test("step timings that keep coming take bounded memory, and reach back to the start", () => {
  const process = new ProcessState("p");
  const phases = { steps: 8, optimizer: 0, between: 0, forward: 1, backward: 1 };
  for (let step = 8; step < 2_000_000; step += 8) {
    process.apply({ type: "pace", seq: step, time: step, step, ...phases });
  }
  expect(process.paces.length).toBeLessThanOrEqual(80_000);
  expect(process.paces[0]?.step).toBeLessThan(1000);
});
