import fc from "fast-check";
import { expect, test } from "vitest";
import type { EventOf } from "../../src/protocol/events";
import { dashboardOf } from "../../src/run/dashboard";
import { ProcessState } from "../../src/run/process";
import { Series } from "../../src/run/series";
import { rankOf } from "./job";
import { processOf, sampleProcess } from "./sample";

test("the sample has a line for each optimizer, and the norm before clipping", () => {
  const lines = dashboardOf(sampleProcess()).charts.map(({ metric, lines }) => [
    metric,
    ...lines.map(({ values }) => values),
  ]);
  expect(lines).toEqual([
    ["loss", [5.25, 5.125, null, null]],
    ["gradNorm", [null, 3.5, null, null], [0.25]],
    ["lossScale", [65536, 32768, 32768, 16384]],
  ]);
});

test("a routine skip is marked as skipped, and not as non-finite", () => {
  expect(dashboardOf(sampleProcess()).marks).toEqual([
    { kind: "finding", first: 2, last: 2 },
    { kind: "nonFinite", first: 2, last: 3 },
    { kind: "skipped", first: 0, last: 0 },
    { kind: "skipped", first: 2, last: 3 },
    { kind: "checkpoint", first: 0, last: 0 },
    { kind: "checkpoint", first: 2, last: 2 },
  ]);
});

test("thinning keeps the highest value, and the steps in order even after a rollback", () => {
  const point = fc.tuple(fc.nat(500), fc.integer());
  fc.assert(
    fc.property(fc.array(point, { minLength: 1, size: "large" }), (points) => {
      const series = new Series();
      for (const [step, value] of points) series.add(step, value);
      const { steps, values } = series.thinned(10);
      expect(steps.length).toBeLessThanOrEqual(20);
      expect(steps).toEqual([...new Set(steps)].sort((a, b) => a - b));
      expect(values).toContain(Math.max(...points.map(([, value]) => value)));
    }),
  );
});

test("a million steps make a small page that still shows a single spike and a single NaN", () => {
  const process = new ProcessState("p");
  const oddLosses = new Map([
    [123_457, 99],
    [500_001, -7],
    [777_777, Number.NaN],
  ]);
  for (let step = 0; step < 1e6; step++) {
    const [loss, skipped] = [oddLosses.get(step) ?? 1, step % 3 === 0];
    process.apply({ type: "step", seq: step, time: 0, step, optimizer: 0, loss, skipped });
  }
  const dashboard = dashboardOf(process);
  expect(JSON.stringify(dashboard).length).toBeLessThan(50_000);
  expect(dashboard.charts[0]?.lines[0]?.values).toEqual(expect.arrayContaining([99, -7]));
  expect(dashboard.marks).toContainEqual({ kind: "nonFinite", first: 777_777, last: 777_777 });
});

test("at a stop, an optimizer that has yet to step shows no norm", () => {
  const step = (step: number, optimizer: number) => ({
    type: "step",
    step,
    optimizer,
    gradNorm: 2,
  });
  const stop = { type: "stopped", reason: "pause", step: 1, frames: [] };
  const [norm] = dashboardOf(processOf([step(0, 0), step(0, 1), step(1, 0), stop])).charts;
  expect(norm?.lines.map(({ latest }) => latest)).toEqual([2, undefined]);
});

test("steps that are told late, even twice, end up as if they had been told in order", () => {
  const flags = fc.record({ isLate: fc.boolean(), skipped: fc.boolean(), isNaN: fc.boolean() });
  fc.assert(
    fc.property(fc.array(flags), (made) => {
      const kept = { isLate: false, skipped: false, isNaN: false };
      const steps = [kept, ...made, kept].map(({ isLate, skipped, isNaN: isBad }, step) => {
        const loss = isBad ? "NaN" : step;
        return { isLate, type: "step", time: step >> 1, step, loss, skipped };
      });
      const backfill = { type: "backfill", steps: steps.filter(({ isLate }) => isLate) };
      const late = processOf([...steps.filter(({ isLate }) => !isLate), backfill, backfill]);
      expect(late.metrics.table).toEqual(processOf(steps).metrics.table);
      expect(dashboardOf(late)).toEqual(dashboardOf(processOf(steps)));
    }),
    { seed: 7 },
  );
});

test("a checkpoint's files are one event, and a resume is placed at its step", () => {
  const files = (action: string, folder: string, step: number) =>
    ["model.safetensors", "optimizer.pt"].map((name) => {
      return { type: "checkpoint", action, path: `/out/${folder}/${name}`, step };
    });
  const restore = { type: "restore", source: "file", step: 15, loadedAt: 0 };
  const told = [
    ...files("load", "checkpoint-15", 0),
    restore,
    ...files("save", "checkpoint-30", 30),
  ];
  expect(dashboardOf(processOf(told)).events).toMatchObject([
    { first: 30, text: "saved checkpoint-30", path: "/out/checkpoint-30" },
    { first: 15, text: "loaded checkpoint-15" },
  ]);
});

test("a restarted job is one curve, beside the steps that the restart undid", () => {
  const attempts = [
    rankOf({ rank: 0, steps: [0, 6], later: [{ type: "step", step: 6, loss: "NaN" }] }),
    rankOf({ rank: 0, at: 50, steps: [0, 0] }),
    rankOf({ rank: 0, at: 100, steps: [4, 9] }),
  ] as const;
  const other = rankOf({ rank: 1, steps: [0, 99] });
  const { charts, events } = dashboardOf(attempts[2], [other, ...attempts.toReversed()]);
  expect(charts[0]?.lines).toMatchObject([
    {
      steps: [0, 1, 2, 3, 4, 5, 6, 7, 8],
      latest: 1 / 9,
      undone: [{ steps: [4, 5, 6], values: [1 / 5, 1 / 6, null] }],
    },
  ]);
  expect(events.map(({ first, text }) => `${first} ${text}`)).toEqual([
    "6 NaN or Inf on 1 step",
    "4 restart 2",
  ]);
  // Until the new attempt takes a step, nothing is undone.
  expect(dashboardOf(attempts[1], attempts).charts[0]?.lines).toMatchObject([
    { steps: [0, 1, 2, 3, 4, 5, 6], undone: [] },
  ]);
});

test("a job that only shares the folder is no earlier attempt", () => {
  const alongside = rankOf({ rank: 0, at: 99, steps: [0, 20] });
  const another = rankOf({ rank: 0, steps: [0, 20] });
  another.start = { ...(another.start as EventOf<"start">), script: "pretrain.py" };
  const process = rankOf({ rank: 0, at: 100, steps: [0, 3] });
  const { charts, events } = dashboardOf(process, [another, alongside, process]);
  expect(charts[0]?.lines).toMatchObject([{ steps: [0, 1, 2], undone: [] }]);
  expect(events).toEqual([]);
});

test("many skips are one event, and each keeps its mark", () => {
  const steps = Array.from({ length: 200 }, (_, step) => {
    return { type: "step", step, loss: 1, skipped: step % 10 === 5 };
  });
  const { events, marks } = dashboardOf(processOf(steps));
  expect(events).toMatchObject([{ first: 5, last: 195, text: "the scaler skipped 20 steps" }]);
  expect(marks).toHaveLength(20);
});

test("the steps that thinning left are not given as all that there were", () => {
  const steps = Array.from({ length: 20 }, (_, index) => {
    return { type: "step", step: 64 * index, loss: index === 19 ? "NaN" : 1, skipped: true };
  });
  const process = processOf(steps);
  process.start = { ...(sampleProcess().start as EventOf<"start">), thinned: 1 };
  expect(dashboardOf(process).events.map(({ text }) => text)).toEqual([
    "NaN or Inf on at least 1 step",
    "the scaler skipped at least 20 steps",
  ]);
});
