import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { expect, onTestFinished, test } from "vitest";
import { findChromium } from "../../scripts/chromium.mjs";
import { RunFolder } from "../../src/node/run/folder";
import { storyOfRun } from "../../src/node/run/source";
import { groupBy } from "../../src/run/incidents/attempts";
import type { TraceEvent } from "../../src/run/timeline/perfetto";
import { timelineOf } from "../../src/run/timeline/timeline";
import { cli, scratch } from "../paths";
import { generateRun } from "./generate.mjs";
import { failed, finished, rankOf, tell } from "./job";
import { folderWith, sampleWith } from "./sample";

function exported(folder: string, flag: string, name: string): string {
  const path = join(scratch(), name);
  const { stderr } = spawnSync(process.execPath, [cli, "report", folder, flag, path]);
  expect(String(stderr)).toBe("");
  return path;
}

test("healthy ranks fold away, and unfold on request", async () => {
  const folder = scratch();
  generateRun(folder, { ranks: 20, steps: 20 });
  const run = await RunFolder.read(folder);
  const labels = (unfolded: number) =>
    timelineOf(storyOfRun(run), run.processes, { unfolded }).lanes.map(({ label }) => label);
  expect(labels(0)).toEqual(["rank 0", "rank 14", "18 other ranks"]);
  expect(labels(2)).toEqual(["rank 0", "rank 1", "rank 2", "rank 14", "16 other ranks"]);
  expect(labels(32)).toHaveLength(20);
});

test("a long run keeps its spike, and a zoom has every step", () => {
  const process = rankOf({ rank: 0, ranks: 1, steps: [0, 20_000] });
  process.metrics.table.loss[12_345] = 99;
  const lossIn = (window?: [number, number]) =>
    timelineOf(tell([process]), [process], { window }).curves[0];
  expect(lossIn()?.values).toContain(99);
  expect(lossIn()?.values.length).toBeLessThan(2000);
  expect(lossIn()?.values.slice(-2)).toEqual([1 / 20_000, null]);
  expect(lossIn([100, 103])?.steps).toEqual(expect.arrayContaining([99, 100, 101, 102]));
});

test("a mark leads to its line or its checkpoint, and a user's action has one", () => {
  const later = [
    { type: "checkpoint", action: "save", path: "/a.pt", step: 10, after: 1 },
    { type: "action", action: "skip", step: 10, message: "Skipping it.", after: 2 },
    failed("exception", 10, { file: "/train.py", line: 3, after: 3 }),
  ];
  const process = rankOf({ rank: 0, ranks: 1, later });
  expect(timelineOf(tell([process]), [process]).lanes[0]?.marks).toMatchObject([
    { kind: "save", time: 11, target: { type: "openCheckpoint", path: "/a.pt" } },
    { kind: "action", time: 12, text: "step 10: Skipping it." },
    { kind: "incident", time: 13, target: { type: "openLine", file: "/train.py", line: 3 } },
  ]);
});

test("only the debugger's stops are drawn as pauses, and NaN weights stay red to the end", () => {
  const slow = { type: "stall", excused: true, ended: true };
  const before = [{ ...slow, step: 0, phase: "start", seconds: 0.5 }];
  const later = [
    { ...slow, step: 10, phase: "evaluation", seconds: 5, after: 5 },
    { type: "step", step: 10, loss: "NaN", after: 6 },
    { type: "stopped", reason: "fault", step: 10, frames: [], after: 6 },
    { type: "resumed", reason: "continue", after: 9 },
    { ...slow, step: 10, phase: "optimizer", seconds: 3, after: 9 },
    { ...finished(11), after: 20 },
  ];
  const process = rankOf({ rank: 0, ranks: 1, before, later });
  const spans = timelineOf(tell([process]), [process]).lanes[0]?.spans;
  expect(spans?.map(({ kind, from, to }) => [kind, from, to])).toEqual([
    ["startUp", 0, 1],
    ["training", 1, 30],
    ["nonFinite", 10, 30],
    ["busy", 10, 15],
    ["held", 16, 19],
  ]);
});

test("a trace has named threads whose slices do not overlap, as its format requires", () => {
  const folder = scratch();
  generateRun(folder, { ranks: 3, steps: 40 });
  const events: TraceEvent[] = JSON.parse(
    readFileSync(exported(folder, "--trace", "t.json"), "utf8"),
  ).traceEvents;
  const named = (name: string) => events.filter((event) => event.name === name);
  expect(named("process_name").map(({ args }) => args?.name)).toEqual([
    "job",
    "rank 0",
    "rank 1",
    "rank 2",
  ]);
  expect(named("killed · rank 2 · step 24 · forward")).toMatchObject([{ ts: 52e6, dur: 50.5e6 }]);
  expect(named("step 22")).toHaveLength(2 * 3);
  expect(named("Loss")).toHaveLength(24 + 20);

  const threads = named("thread_name").map(({ tid }) => tid);
  expect(new Set(threads).size).toBe(threads.length);
  for (const slices of groupBy(
    events.filter(({ ph }) => ph === "X"),
    ({ tid }) => tid,
  )) {
    expect(threads).toContain(slices[0]?.tid);
    const edges = slices.flatMap(({ ts = NaN, dur = NaN }) => [ts, ts + dur]);
    expect(edges).toEqual(edges.toSorted((a, b) => a - b));
  }
});

test("a report is one file that loads nothing, and in which a name stays text", async () => {
  const script = "<img src=x onerror=alert(1)><!--&amp;.py";
  const record = sampleWith({ script }).replaceAll("mm overflowed", "</script>mm overflowed");
  const path = exported(folderWith({ "p.ulpscope.jsonl": record }), "--html", "report.html");

  const browser = await chromium.launch({ executablePath: findChromium() });
  onTestFinished(() => browser.close());
  const page = await browser.newPage();
  const requests: string[] = [];
  page.on("request", (request) => requests.push(request.url()));
  await page.goto(pathToFileURL(path).href);
  expect(await page.title()).toBe(`${script}: Ulpscope report`);
  expect(await page.locator("h1").textContent()).toContain(script);
  expect(await page.getByLabel("First cause").innerText()).toMatch(/overflowed float16.*Fix: /s);
  await page.locator(".mark.finding").click();
  expect(await page.locator("article:focus").innerText()).toContain(
    "</script>mm overflowed float16",
  );
  expect(requests).toHaveLength(1);
});

test("an export that cannot be written says where", () => {
  const path = join(scratch(), "absent", "report.html");
  const args = [cli, "report", folderWith({ "p.ulpscope.jsonl": sampleWith({}) }), "--html", path];
  const { status, stderr } = spawnSync(process.execPath, args, { encoding: "utf8" });
  expect([status, stderr]).toEqual([2, expect.stringContaining(`Could not write ${path}`)]);
});
