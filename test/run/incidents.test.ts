// Cases that real processes cannot show on one machine. python/tests/test_incidents.py has the rest.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import * as v from "valibot";
import { expect, test } from "vitest";
import { RunFolder } from "../../src/node/run/folder";
import { storyOfRun } from "../../src/node/run/source";
import { EventSchema } from "../../src/protocol/events";
import { formatDuration } from "../../src/run/duration";
import { describeGoodput } from "../../src/run/incidents/describe";
import type { Story } from "../../src/run/incidents/story";
import { parseLastWords } from "../../src/run/pulse";
import { parseEvent } from "../../src/run/record";
import { scratch } from "../paths";
import { generateRun } from "./generate.mjs";
import { failed, finished, type Made, rankOf, resumed, tell } from "./job";
import { folderWith, sampleWith } from "./sample";

const SEEDED = { seed: 7, numRuns: 60 };
const STOPPED = { type: "stopped", reason: "pause", frames: [] };

const gists = ({ incidents }: Story) =>
  incidents.map(({ kind, rank, step, lostSteps, recovered }) => [
    kind,
    rank,
    step,
    lostSteps,
    recovered,
  ]);

/** Rank 1 is killed after step 9. At second 30 the job starts again, from step 6. */
function restarted(skews = [0, 0, 0]) {
  return skews.flatMap((skew, rank) => [
    rankOf({ rank, ranks: 3, skew, later: rank === 1 ? [] : [failed("peer", 10)] }),
    rankOf({
      rank,
      ranks: 3,
      skew,
      at: 30,
      steps: [6, 20],
      before: [resumed(6)],
      later: [finished(20)],
    }),
  ]);
}

test("downtime runs to the first good step, and goodput also pays for the steps done again", () => {
  const story = tell(restarted());
  expect(gists(story)).toEqual([["killed", 1, 10, 4, true]]);
  expect(story.incidents[0]?.downtimeSeconds).toBe(21);
  expect(story.incidents[0]?.consequences).toEqual([
    expect.stringContaining("likewise 1 other rank"),
  ]);
  // Undisturbed, 19 seconds would lie between the first update and the twentieth.
  expect(story.goodput).toMatchObject({ seconds: 43, downSeconds: 21, redoneSeconds: 3 });
  expect(story.goodput?.fraction).toBeCloseTo(19 / 43);
});

test("a dead job's unsaved steps are lost before it restarts, as they are after", () => {
  const save = { type: "checkpoint", action: "save", step: 6, path: "/a.pt", after: -3.9 };
  const deadWith = (later: object[]) => tell([rankOf({ rank: 0, ranks: 1, later })]).goodput;
  const saved = deadWith([save, failed("exception", 10, { after: 0 })]);
  expect(saved).toMatchObject({ seconds: 9, unsavedSeconds: 3, redoneSeconds: 0 });
  expect(saved && describeGoodput(saved)).toContain("3 s on steps in no checkpoint");
  expect(deadWith([failed("exception", 10)])?.fraction).toBe(0);
  expect(deadWith([{ ...save, step: 10, after: 0 }])?.fraction).toBe(1);
  expect(tell(restarted()).goodput?.unsavedSeconds).toBe(0);
});

test.each([
  [true, 10],
  [false, 7],
])("a killed rank whose last steps never arrived, sharded: %s", (sharded, step) => {
  const before = [{ type: "layout", rank: 1, worldSize: 2, sharded }];
  const story = tell([
    rankOf({ rank: 0, later: [failed("peer", 10)] }),
    rankOf({ rank: 1, steps: [0, 7], before }),
  ]);
  expect(gists(story)).toEqual([["killed", 1, step, 0, false]]);
});

test("clocks that are hours apart change nothing", () => {
  const skew = fc.integer({ min: 0, max: 18 }).map((it) => it * 1000);
  const check = (skews: number[]) => {
    const story = tell(restarted(skews));
    expect(gists(story)).toEqual([["killed", 1, 10, 4, true]]);
    expect(story.incidents[0]?.downtimeSeconds).toBeCloseTo(21);
    expect(story.goodput?.fraction).toBeCloseTo(19 / 43);
  };
  fc.assert(fc.property(fc.tuple(skew, skew, skew), check), SEEDED);
});

test("a job that comes back with fewer ranks is the same job, whatever its clocks", () => {
  const again = { ranks: 2, at: 30, steps: [5, 12], before: [resumed(5)], later: [finished(12)] };
  const story = tell([
    rankOf({ rank: 0, ranks: 3, later: [failed("peer", 10)] }),
    rankOf({ rank: 1, ranks: 3, skew: -500, later: [failed("peer", 10)] }),
    rankOf({ rank: 2, ranks: 3, skew: 500, later: [failed("memory", 10, { after: 0 })] }),
    rankOf({ rank: 0, ...again } as Made),
    rankOf({ rank: 1, skew: -500, ...again } as Made),
  ]);
  expect(gists(story)).toEqual([["out-of-memory", 2, 10, 5, true]]);
});

test("the rank that the others lost is named, though it has no record or looks alive", () => {
  const witness = () => rankOf({ rank: 0, later: [failed("peer", 10)] });
  expect(gists(tell([witness()]))).toEqual([["killed", 1, 10, 0, false]]);
  expect(gists(tell([witness(), rankOf({ rank: 1 })], "live"))).toEqual([
    ["killed", 1, 10, 0, false],
  ]);
  const early = rankOf({ rank: 1, later: [finished(10)] });
  expect(gists(tell([witness(), early]))).toEqual([["exit", 1, 10, 0, false]]);
});

test("a run that is only out of reach has no incident", () => {
  expect(gists(tell([rankOf({ rank: 0 }), rankOf({ rank: 1 })], "silent"))).toEqual([]);
});

test("ranks that NCCL aborts are victims of the one that launched fewer collectives", () => {
  const ranks = [41, 41, 40].map((collectives, rank) => {
    const stall = {
      type: "stall",
      after: 600,
      step: 10,
      phase: "backward",
      seconds: 600,
      collectives,
    };
    const process = rankOf({ rank, ranks: 3, later: [stall] });
    process.dump = { signal: rank === 2 ? "SIGTERM" : "SIGABRT" };
    return process;
  });
  expect(gists(tell(ranks))).toEqual([["hang", 2, 10, 0, false]]);
});

test("a frozen rank is a hang while the others wait, and once they time out", () => {
  const frozen = rankOf({ rank: 1 });
  frozen.hearPulse({ time: 1010.4, step: 10, phase: "forward", since: 1010.2 });
  const stall = {
    type: "stall",
    after: 30,
    step: 10,
    phase: "backward",
    seconds: 29.5,
    collectives: 9,
  };
  const waiting = rankOf({ rank: 0, later: [stall] });
  expect(gists(tell([waiting, frozen], "live"))).toEqual([["hang", 1, 10, 0, false]]);
  const timedOut = rankOf({ rank: 0, later: [stall, failed("timeout", 10, { after: 60 })] });
  expect(gists(tell([timedOut, frozen]))).toEqual([["hang", 1, 10, 0, false]]);
});

test("the stages of a pipeline do not straggle, though they begin at different times", () => {
  const stage = (rank: number, module: string) => {
    const pace = { type: "pace", step: 8, steps: 8, optimizer: 0, forward: 0.2 };
    const before = [
      { type: "model", model: "M", layers: [{ module, class: "L", parameterCount: 1 }] },
    ];
    const later = [{ ...pace, between: rank * 0.6, backward: 0.8 - rank * 0.6 }, finished(10)];
    return rankOf({ rank, before, later });
  };
  expect(gists(tell([stage(0, "a"), stage(1, "b")]))).toEqual([]);
  expect(tell([stage(0, "a"), stage(1, "a")]).incidents).toMatchObject([
    { kind: "straggler", rank: 1 },
  ]);
});

test("a replica that comes back under a new name is known by its heal", () => {
  const healed = { type: "restore", source: "peer", step: 25, peer: "a" };
  const alone = { rank: 0, ranks: 1 };
  const story = tell([
    rankOf({ ...alone, replica: "a", steps: [0, 40], later: [finished(40)] }),
    rankOf({ ...alone, replica: "b" }),
    rankOf({
      ...alone,
      replica: "c",
      at: 25,
      steps: [25, 40],
      before: [healed],
      later: [finished(40)],
    }),
  ]);
  expect(gists(story)).toEqual([["killed", 0, 10, 0, true]]);
  expect(story.goodput?.fraction).toBeCloseTo(1 - 16 / 2 / 39);
});

test("a record and a pulse that are cut at any byte still give the incident", async () => {
  const folder = scratch();
  const { victim } = generateRun(folder, { ranks: 2, steps: 20 });
  const [record, pulse] = [".ulpscope.jsonl", ".pulse"].map((suffix) => {
    const path = join(folder, `rank${victim}-00000000${suffix}`);
    return { path, bytes: readFileSync(path) };
  }) as [{ path: string; bytes: Buffer }, { path: string; bytes: Buffer }];
  const check = async (recordBytes: number, pulseBytes: number) => {
    writeFileSync(record.path, record.bytes.subarray(0, recordBytes));
    writeFileSync(pulse.path, pulse.bytes.subarray(0, pulseBytes));
    const { incidents } = storyOfRun(await RunFolder.read(folder));
    expect(incidents).toMatchObject([{ kind: "killed", rank: victim, recovered: true }]);
  };
  const cuts = [record, pulse].map(({ bytes }) => fc.nat(bytes.length)) as [
    fc.Arbitrary<number>,
    fc.Arbitrary<number>,
  ];
  await fc.assert(fc.asyncProperty(...cuts, check), { ...SEEDED, numRuns: 25 });
});

test("a rank of a large job has its latest layer ranges all the same", async () => {
  const read = async (worldSize: number) => {
    const folder = folderWith({ "p.ulpscope.jsonl": sampleWith({ rank: 5, worldSize }) });
    return (await RunFolder.read(folder)).processes[0]?.measures;
  };
  expect((await read(1000))?.size).toBe(1);
  expect(await read(1000)).toEqual(await read(8));
});

test("a dump gives its signal, and the script's line", () => {
  const frames = [
    '  File "/env/lib/python3.11/site-packages/torch/optim/adam.py", line 9 in step',
    '  File "/home/zo\\xeb/train.py", line 41 in <module>',
  ];
  const dumpOf = (heading: string) => parseLastWords(`{}\n${heading}\n${frames.join("\n")}\n`).dump;
  const place = { file: "/home/zoë/train.py", line: 41 };
  expect(dumpOf("Stack (most recent call first):")).toEqual({ signal: "SIGTERM", ...place });
  expect(dumpOf("Fatal Python error: Bus error\r")).toEqual({ signal: "SIGBUS", ...place });
  expect(parseLastWords("{}\n   \n").dump).toBeUndefined();
});

test("the quick way to read a step agrees with the schema", () => {
  const odd = fc.constantFrom(0, 3, 2.5, -1, 1e300, "NaN", "7", true, null);
  const field = fc.oneof({ arbitrary: fc.nat(), weight: 12 }, odd);
  const names = ["optimizer", "loss", "gradNorm", "unclippedGradNorm", "lossScale"];
  const fields = Object.fromEntries(["seq", "time", "step", ...names].map((name) => [name, field]));
  const step = fc.record(
    { type: fc.constant("step"), ...fields, skipped: odd } as Record<string, fc.Arbitrary<unknown>>,
    { requiredKeys: ["type", "seq", "time", "step"] },
  );
  const check = (json: object) => {
    const bySchema = v.safeParse(EventSchema, json);
    expect(parseEvent({ ...json })).toEqual(bySchema.success ? bySchema.output : "damaged");
  };
  fc.assert(fc.property(step, check), { ...SEEDED, numRuns: 1000 });
});

test("durations have at most two units, and round into the next", () => {
  expect([0, 0.08, 0.9999, 6.14, 59.97, 245, 3599.7, 183_700].map(formatDuration)).toEqual([
    ...["0 s", "80 ms", "1 s", "6.1 s"],
    ...["1 min", "4 min 5 s", "1 h", "2 d 3 h"],
  ]);
});

test("another job in the same folder is not the restart", () => {
  const alone = (made: Partial<Made>) => rankOf({ rank: 0, ranks: 1, ...made });
  const crashed = alone({ later: [failed("exception", 10)] });
  const [alongside, other, resumer] = [
    alone({ at: 2, steps: [0, 30], later: [finished(30)] }),
    alone({ at: 30, later: [finished(10)] }),
    alone({ at: 30, steps: [6, 20], before: [resumed(6)], later: [finished(20)] }),
  ];
  for (const { start } of [other, resumer]) Object.assign(start ?? {}, { script: "other.py" });
  expect([alongside, other, resumer].flatMap((it) => gists(tell([crashed, it])))).toEqual([
    ["exception", 0, 10, 0, false],
    ["exception", 0, 10, 0, false],
    ["exception", 0, 10, 4, true],
  ]);
});

test("a rank that is slow in backward is named, but not one that is as slow in forward", () => {
  const paced = (rank: number, forward: number, computing: number) => {
    const phases = { optimizer: 0.01, between: 0, forward, backward: 0.99 - forward };
    const paces = [8, 16].map((step) => ({
      ...{ type: "pace", after: step - 16, step, steps: 8, ...phases },
      exchange: phases.backward - computing,
    }));
    return rankOf({ rank, steps: [0, 17], later: [...paces, finished(17)] });
  };
  const blamed = (...ranks: ReturnType<typeof paced>[]) =>
    tell(ranks).incidents.map(({ kind, rank, phase }) => [kind, rank, phase]);
  expect(blamed(paced(0, 0.1, 0.2), paced(1, 0.1, 0.85))).toEqual([["straggler", 1, "backward"]]);
  // It has a third of a core.
  expect(blamed(paced(0, 0.1, 0.22), paced(1, 0.3, 0.66))).toEqual([]);
  // The network is slow for both.
  expect(blamed(paced(0, 0.1, 0.2), paced(1, 0.1, 0.21))).toEqual([]);
});

test("steps on NaN weights are not goodput, and those that a scaler skipped and got past are", () => {
  const goodputWith = (fields: object, good: number) => {
    const steps = Array.from({ length: 25 }, (_, index) => ({
      type: "step",
      step: 20 + index,
      after: 1 + index,
      ...(index < 25 - good ? { loss: "NaN", ...fields } : { loss: 1 }),
    }));
    return tell([rankOf({ rank: 0, ranks: 1, steps: [0, 20], later: steps })], "live").goodput;
  };
  expect(goodputWith({}, 0)).toMatchObject({
    seconds: 44,
    nonFiniteSeconds: 25,
    fraction: 1 - 25 / 44,
  });
  expect(goodputWith({ skipped: true }, 0)?.nonFiniteSeconds).toBe(25);
  expect(goodputWith({ skipped: true }, 20)?.fraction).toBe(1);
});

test("time stopped in the debugger is lost once, however many ranks stop, and not before step 0", () => {
  const stopped = (step: number, after: number) => ({ ...STOPPED, step, after });
  const goesOn = (after: number) => ({ type: "resumed", reason: "continue", after });
  const before = [
    { ...STOPPED, reason: "entry", step: 0, time: 1000.1 },
    { type: "resumed", reason: "continue", time: 1000.9 },
  ];
  const goodputWith = (later: (rank: number) => object[]) =>
    tell(
      [0, 1].map((rank) => rankOf({ rank, before, later: later(rank) })),
      "live",
    ).goodput;
  expect(goodputWith(() => [])).toMatchObject({ fraction: 1, pausedSeconds: 0 });

  // The next step is NaN, and the pause inside it is not counted again as a step with NaN.
  const step = { type: "step", step: 10, loss: "NaN", after: 31 };
  const paused = goodputWith((rank) => [stopped(9, rank / 2), goesOn(30), step]);
  expect(paused).toMatchObject({ seconds: 40, pausedSeconds: 30, nonFiniteSeconds: 1 });
  expect(paused?.fraction).toBeCloseTo(9 / 40);
  expect(paused && describeGoodput(paused)).toContain("30 s paused in the debugger");

  const ended = goodputWith(() => [stopped(9, 0), { ...finished(9), after: 27 }]);
  expect(ended).toMatchObject({ seconds: 36, pausedSeconds: 27, fraction: 0.25 });
});
