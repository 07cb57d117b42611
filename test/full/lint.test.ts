// The rules against the real libraries: their verdicts on configs, and their own sources.
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { expect, test } from "vitest";
import { lintPaths } from "../../src/server/lint-paths";
import { ACCELERATE, DEEPSPEED } from "../lint/config-cases";
import { root, venvPython } from "../paths";

const python = (args: string[], input = "") =>
  execFileSync(venvPython, args, { input, encoding: "utf8", stdio: "pipe" })
    .trim()
    .split("\n")
    .at(-1) ?? "";

test.for([
  ["deepspeed", DEEPSPEED],
  ["accelerate", ACCELERATE],
] as const)("%s refuses exactly the configs that are errors", ([library, cases]) => {
  const script = join(root, "test", "lint", "library_verdicts.py");
  const configs = JSON.stringify(cases.map(([config]) => config));
  const refusals: (string | null)[] = JSON.parse(python([script, library], configs));
  for (const [index, [config, reports]] of cases.entries()) {
    const isError = reports.some((report) => report.startsWith("error"));
    const refusal = refusals[index];
    expect.soft(refusal !== null, `${JSON.stringify(config)}: ${refusal}`).toBe(isError);
  }
});

test.for(["transformers", "accelerate", "lightning", "torchao"])("no false alarm in %s", (name) => {
  const packages = python(["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]);
  const { findings, skipped, files } = lintPaths([join(packages, name)], []);
  expect(files).toBeGreaterThan(50);
  expect({ findings, skipped }).toEqual({ findings: [], skipped: [] });
});
