import { spawnSync } from "node:child_process";
import { basename, join } from "node:path";
import { expect, test } from "vitest";
import type { LintFinding } from "../../src/server/lint-paths";
import { cli, fixtures, root } from "../paths";
import { folderWith } from "../run/sample";

const CASE_08 = join(fixtures, "cases", "case_08.py");

function run(...args: string[]) {
  return spawnSync(process.execPath, [cli, "lint", ...args], { encoding: "utf8" });
}

test("flags the clip in case_08, and no healthy script", () => {
  const { stdout, status } = run(join(fixtures, "cases"), join(root, "examples"), "--json");
  const found = (JSON.parse(stdout).findings as LintFinding[]).map(
    ({ file, line, severity, kind }) => `${basename(file)}:${line} ${severity} ${kind}`,
  );
  expect(found).toContain("case_08.py:31 warning clip-before-unscale");
  expect(found).toContain("case_04.py:22 warning eps-underflow");
  expect(found).toContain("case_21.py:31 warning scaler-fp16-parameters");
  expect(found.filter((it) => it.startsWith("healthy"))).toEqual([]);
  expect(status).toBe(0);
});

test("exits with 1 on an error, and on a warning only when strict", () => {
  const folder = folderWith({ "ds.json": '\uFEFF{"fp16":{"enabled":true,"loss_scale":-1}}' });
  const { status, stdout } = run(folder);
  expect(status).toBe(1);
  expect(stdout).toContain("ds.json:1:25: error: DeepSpeed refuses a loss_scale");
  expect(run(CASE_08, "--strict").status).toBe(1);
  expect(run(CASE_08, "--strict", "--ignore", "clip-before-unscale")).toMatchObject({
    status: 0,
    stdout: "No findings in 1 file.\n",
  });
});

test("a config that cannot be parsed does not pass", () => {
  const yaml = "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n";
  const folder = folderWith({
    "tab.yaml": yaml.replace("  ", "\t"),
    "wide.yaml": Buffer.from(`\uFEFF${yaml}`, "utf16le"),
  });
  const { status, stdout } = run(folder);
  expect(status).toBe(1);
  expect(stdout).toMatch(/tab\.yaml:3:1: error: Accelerate cannot parse .* there is a tab here/);
  expect(stdout).toMatch(/Not checked: .*wide\.yaml: .*UTF-16/);
  expect(stdout).toContain("1 finding in 1 file, and 1 not checked.");
  expect(run(join(folder, "wide.yaml")).status).toBe(2);
});

test("says what it could not check", () => {
  const deep = `import torch\n${"x = x.T\n".repeat(20_000)}x + 1e-8\n`;
  const folder = folderWith({
    "deep.py": deep,
    "notes.txt": "",
    "bytes.py": new Uint8Array([255, 0]),
  });
  expect(run(folder).stdout).toMatch(/Not checked: .*deep\.py: .*nested too deeply/);
  for (const [code, ...args] of [
    ["not-found", join(folder, "missing.py")],
    ["unsupported", join(folder, "notes.txt")],
    ["usage", CASE_08, "--ignore", "no-such-rule"],
  ]) {
    const { status, stdout } = run(...args, "--json");
    expect([status, JSON.parse(stdout).error.code]).toEqual([2, code]);
  }
});
