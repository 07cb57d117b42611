// What a release offered keeps working. Add to test/fixtures/released, and never edit what is there.
import { spawnSync } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { cli, fixtures } from "../paths";
import { publicNames } from "./names";

const released = join(fixtures, "released");

test("no public name is gone, and each is listed", () => {
  const listed = readFileSync(join(released, "names.txt"), "utf8").trimEnd().split(/\r?\n/);
  const current = publicNames();
  expect(listed.filter((name) => !current.includes(name))).toEqual([]);
  expect(current.filter((name) => !listed.includes(name))).toEqual([]);
});

// Each report is kept without its prose, and without statuses, which depend on a file's age.
test.each(readdirSync(join(released, "runs")))("the run %s reads as it did", (name) => {
  const folder = join(released, "runs", name);
  const { stdout } = spawnSync(process.execPath, [cli, "report", folder, "--json"]);
  const then = JSON.parse(readFileSync(join(folder, "report.json"), "utf8"));
  expect(JSON.parse(stdout.toString())).toMatchObject(then);
});
