import { expect, test } from "vitest";
import type { ProcessState } from "../../src/run/process";
import { separateRuns } from "../../src/run/separate-runs";
import { failed, finished, type Made, rankOf, resumed } from "./job";

function launched(made: Partial<Made>, launch = {}): ProcessState {
  const start = { launch: { command: "a", ...launch }, ...made.start };
  return rankOf({ rank: 0, ranks: 1, later: [finished(made.steps?.[1] ?? 10)], ...made, start });
}

/** The runs, as positions in the list. */
function runsOf(...processes: ProcessState[]): number[][] {
  return separateRuns(processes).map((run) => run.map((it) => processes.indexOf(it)));
}

const crashed = { later: [failed("exception", 10)] };
const saved = (step: number, path: string) => ({ type: "checkpoint", action: "save", step, path });

test("records that do not say how they were launched stay one run", () => {
  const untold = [0, 50].map((at) => rankOf({ rank: 0, ranks: 1, at, later: [finished(10)] }));
  expect(runsOf(...untold)).toEqual([[0, 1]]);
});

test("a fresh job is a new run, after a crash and beside a job that still trains", () => {
  expect(runsOf(launched(crashed), launched({ at: 50 }))).toEqual([[0], [1]]);
  expect(runsOf(launched({}), launched({ at: 5 }))).toEqual([[0], [1]]);
});

test("one torchrun's workers are one run, though they restart from scratch", () => {
  const job = (at: number, agent: string) =>
    [0, 1].map((rank) => launched({ rank, ranks: 2, at, ...crashed }, { agent }));
  expect(runsOf(...job(0, "a"), ...job(50, "a"), ...job(100, "b"))).toEqual([
    [0, 1, 2, 3],
    [4, 5],
  ]);
});

test("a resume brings its launcher, and the starts that failed before it, into the run", () => {
  const idle = (at: number) => launched({ at, steps: [0, 0], later: [failed("exception", 0)] });
  const launcher = idle(100);
  const resume = { steps: [5, 20] as [number, number], before: [resumed(5)] };
  const worker = launched({ at: 101, ...resume, start: { parent: launcher.id } });
  expect(runsOf(launched(crashed), idle(50), launcher, worker)).toEqual([[0, 1, 2, 3]]);
});

test("a resume joins the run that saved its file, which is then the latest", () => {
  const [first, second] = ["/a.pt", "/b.pt"].map((path, index) =>
    launched({ at: 50 * index, later: [saved(5, path), finished(10)] }),
  ) as [ProcessState, ProcessState];
  const resume = launched({ at: 100, steps: [5, 20], before: [resumed(5)] });
  expect(runsOf(first, second, resume)).toEqual([[1], [0, 2]]);
});

test("two jobs that start from someone else's checkpoint are two runs", () => {
  const job = (at: number) => launched({ at, steps: [100, 110], before: [resumed(100)] });
  expect(runsOf(job(0), job(50))).toEqual([[0], [1]]);
});

test("a torchft replica joins those that train, and a later job does not", () => {
  const replica = (replica: string, at: number) => launched({ replica, at });
  expect(runsOf(replica("a", 0), replica("b", 5), replica("a", 50))).toEqual([[0, 1], [2]]);
});

test("a job that was killed before its first save is restarted only by the same command", () => {
  const killed = launched({ later: [] });
  expect(runsOf(killed, launched({ at: 50 }))).toEqual([[0, 1]]);
  expect(runsOf(killed, launched({ at: 50 }, { command: "b" }))).toEqual([[0], [1]]);
  expect(runsOf(killed, launched({ at: 50_000 }))).toEqual([[0], [1]]);
});
