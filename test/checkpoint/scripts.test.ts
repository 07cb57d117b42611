// Checkpoints that scripts put together by hand, and that are spoiled with no NaN to show it.
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { verdictsIn, written } from "./answers";

let folder: string;

beforeAll(async () => {
  folder = await written("checkpoint/write_scripts.py");
});

test("their sound twins get no finding", async () => {
  const verdicts = await verdictsIn(join(folder, "sound"));
  expect(verdicts.size).toBe(27);
  for (const [name, verdict] of verdicts) {
    expect.soft(verdict, name).toMatchObject({ findings: [], clean: true });
  }
});

test.each([
  ["error", "negative-variance", 8],
  ["error", "huge-weights", 1],
  ["error", "checksum-mismatch", 1],
  ["error", "uncalled-method", 4],
  ["warning", "missing-part", 13],
  ["error", "non-finite-weights", 2],
  ["warning", "unlike-average", 6],
  ["warning", "mixed-saves", 2],
])("%s %s is never clean", async (severity, kind, count) => {
  const verdicts = await verdictsIn(join(folder, kind));
  expect(verdicts.size).toBe(count);
  for (const [name, verdict] of verdicts) {
    expect.soft(verdict, name).toMatchObject({ findings: [`${severity} ${kind}`], clean: false });
  }
});
