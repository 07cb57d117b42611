// The rules against the real libraries: their verdicts on configs, and their own sources.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { ACCELERATE, DEEPSPEED } from "../lint/config-cases";
import { cli, root, venvPython } from "../paths";

const run = promisify(execFile);

/** The last line that it prints, since the libraries log to stdout too. */
async function python(args: string[], input = ""): Promise<string> {
  const running = run(venvPython, args);
  running.child.stdin?.end(input);
  return (await running).stdout.trim().split("\n").at(-1) ?? "";
}

test.for([
  ["deepspeed", DEEPSPEED],
  ["accelerate", ACCELERATE],
] as const)("%s refuses exactly the configs that are errors", async ([library, cases]) => {
  const script = join(root, "test", "lint", "library_verdicts.py");
  const configs = JSON.stringify(cases.map(([config]) => config));
  const refusals: (string | null)[] = JSON.parse(await python([script, library], configs));
  for (const [index, [config, reports]] of cases.entries()) {
    const isError = reports.some((report) => report.startsWith("error"));
    const refusal = refusals[index];
    expect.soft(refusal !== null, `${JSON.stringify(config)}: ${refusal}`).toBe(isError);
  }
});

test.for(["transformers", "accelerate", "lightning", "torchao"])(
  "no false alarm in %s",
  async (name) => {
    const packages = await python(["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]);
    const { stdout } = await run(process.execPath, [cli, "lint", join(packages, name), "--json"]);
    const { findings, skipped, files } = JSON.parse(stdout);
    expect(files).toBeGreaterThan(50);
    expect({ findings, skipped }).toEqual({ findings: [], skipped: [] });
  },
);
