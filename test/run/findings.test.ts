import { expect, test } from "vitest";
import type { ProcessState } from "../../src/run/process";
import { findingsOf, gravestFirst, passedWithoutStop } from "../../src/run/run";
import { processOf } from "./sample";

const step = (step: number) => ({ type: "step", step, optimizer: 0, loss: 1, skipped: false });
const found = (id: number, kind: string, severity: string, step: number, more = {}) => ({
  type: "finding",
  finding: { id, kind, severity, step, message: "", fix: "", ...more },
});
const kindsIn = (process: ProcessState) => findingsOf([process]).map((it) => it.finding.kind);

test("a finding that is reported late takes its place by the step where it began", () => {
  const process = processOf([
    step(0),
    step(1),
    found(0, "overflow", "error", 1),
    step(2),
    found(1, "lost-update", "warning", 0),
    found(0, "overflow", "error", 1, { count: 2 }),
  ]);
  expect(kindsIn(process)).toEqual(["lost-update", "overflow"]);
  expect(gravestFirst([process]).map((it) => it.finding.count)).toEqual([2, 1]);
});

test.each([
  ["low-headroom", "warning", "overflow", "error"],
  ["flushed-eps", "info", "flushed-eps", "warning"],
])("%s (%s) gives its id to %s (%s), but not its place", (kind, severity, later, graver) => {
  const before = [found(0, kind, severity, 0), step(0), found(1, "fp8-range", "warning", 1)];
  const after = processOf([...before, step(1), found(0, later, graver, 2)]);
  expect(kindsIn(after)).toEqual(["fp8-range", later]);

  const news = findingsOf([after]).filter(({ finding }) => processOf(before).isNew(finding));
  expect(news.map(({ finding }) => finding.kind)).toEqual([later]);
});

test("an error has passed without a stop only once no stop can come for it", () => {
  const passed = (...events: object[]) =>
    findingsOf([processOf([found(0, "non-finite-update", "error", 4), step(5), ...events])]).some(
      passedWithoutStop,
    );
  const stop = { type: "stopped", reason: "fault", step: 5, finding: 0, frames: [] };
  expect(passed()).toBe(false);
  expect(passed(step(6))).toBe(true);
  expect(passed({ type: "end", steps: 6 })).toBe(true);
  expect(passed(stop, step(6))).toBe(false);
});
