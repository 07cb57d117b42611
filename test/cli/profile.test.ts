import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { profileTree } from "../../src/run/profile";
import { cli, fixtures, scratch } from "../paths";
import { processOf, SAMPLE_PATH } from "../run/sample";

const RECORD = join(fixtures, "protocol", "profile.ulpscope.jsonl");

const run = (...args: string[]) =>
  spawnSync(process.execPath, [cli, ...args], { encoding: "utf8" });

test("the JSON has each profile's error, floor and lines", () => {
  const { status, stdout } = run("profile", RECORD, "--json");
  expect(status).toBe(0);
  expect(JSON.parse(stdout).profiles).toMatchObject([
    {
      step: 1,
      lines: [{ file: "/home/user/train.py", line: 12, module: "blocks.0.up", share: 1 }],
    },
    { step: 8, error: 0.4, floor: 0.004, lines: [{ line: 30, share: 0.7 }, { line: 12 }] },
  ]);
});

test("the text shows the profile that was asked for, with what it could not see", () => {
  const { stdout } = run("profile", RECORD);
  expect(stdout).toContain("Step 8. The gradients are 40% off");
  expect(stdout).toMatch(/70% +train\.py:30 +to +40% → 1% with train\.py:12/);
  expect(stdout).toContain("train.py:18  20 of 128 results of topk");
  expect(stdout).toContain("Not seen:\n  train.py:14  The inside of fused_rope.");
  expect(run("profile", RECORD, "--step", "1").stdout).toMatch(/^Step 1\. /);
});

test("a run without a profile says how to get one", () => {
  const { status, stderr } = run("profile", SAMPLE_PATH);
  expect([status, stderr.includes("--profile-at")]).toEqual([2, true]);
  expect(JSON.parse(run("profile", SAMPLE_PATH, "--json").stdout).profiles).toEqual([]);
});

test("the HTML report holds the profiles", () => {
  const html = join(scratch(), "report.html");
  run("report", RECORD, "--html", html);
  expect(readFileSync(html, "utf8")).toContain("the inside of fused_rope");
});

test("the tree adds shares up by module, largest first, and joins single children", () => {
  const events = readFileSync(RECORD, "utf8").trimEnd().split("\n");
  const [, profile] = processOf(events.map((line) => JSON.parse(line))).profiles;
  expect(profile && profileTree(profile)).toMatchObject([
    { label: "outside any model", share: 0.7, children: [{ label: "train.py:30" }] },
    {
      label: "Net.blocks",
      share: expect.closeTo(0.3),
      children: [{ label: "1.up", children: [{ label: "train.py:12" }] }, { label: "0.up" }],
    },
  ]);
});
