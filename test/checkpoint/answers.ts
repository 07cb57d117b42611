import { execFile, spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join, relative } from "node:path";
import { promisify } from "node:util";
import { afterEach, expect } from "vitest";
import { cli, root, scratch, venvPython } from "../paths";

// The commands below block, and vitest gives up on a worker that never gets to answer it.
afterEach(() => new Promise((resolve) => setTimeout(resolve)));

/** Python's arguments for running a script under torchrun. */
export const TWO_RANKS = [
  "-m",
  "torch.distributed.run",
  "--standalone",
  "--local-addr=127.0.0.1",
  "--nproc-per-node=2",
];

/** Runs a Python script of test/, which may import answers.py, in a new folder. */
export async function written(script: string, ...pythonArgs: string[]): Promise<string> {
  const folder = scratch();
  const env = { ...process.env, PYTHONPATH: join(root, "test", "checkpoint") };
  await promisify(execFile)(venvPython, [...pythonArgs, join(root, "test", script)], {
    cwd: folder,
    env,
    maxBuffer: 2 ** 30,
  });
  return folder;
}

export function ulpscope(...args: string[]) {
  const { status, stdout } = spawnSync(process.execPath, [cli, ...args, "--json"], {
    encoding: "utf8",
    maxBuffer: 2 ** 30,
  });
  return { status, ...JSON.parse(stdout) };
}

interface Row {
  name: string;
  shape: number[];
  absmax: number | null;
  sum: number | null;
}

/** `rows` are from answers.py. Returns all that was listed, which may be more. */
export function expectTensors(
  path: string,
  rows: Row[] = JSON.parse(readFileSync(`${path}.answer`, "utf8")),
) {
  const listed = ulpscope("inspect", path, "--stats", "--head", "64");
  expect(listed.error).toBeUndefined();
  expect(rows.length).toBeGreaterThan(0);
  for (const { sum, ...exact } of rows) {
    const actual = listed.tensors.find((tensor: Row) => tensor.name === exact.name);
    expect(actual, exact.name).toMatchObject(exact);
    const tolerance = exact.shape.reduce((a, b) => a * b, 1e-12 * (exact.absmax ?? 0));
    expect(Math.abs(actual.sum - (sum ?? 0))).toBeLessThanOrEqual(tolerance);
  }
  return { ...listed, extra: listed.tensors.length - rows.length };
}

/** "error non-finite-weights" for each finding. */
export function findingsOf(...args: string[]): string[] {
  const { findings, error } = ulpscope("audit", ...args);
  expect(error).toBeUndefined();
  return findings.map(({ severity, kind }: Record<string, string>) => `${severity} ${kind}`);
}

/** One audit of the checkpoints in a folder, or of those named. They come by their paths in it. */
export async function verdictsIn(folder: string, ...names: string[]) {
  const paths = names.length > 0 ? names.map((name) => join(folder, name)) : [folder];
  // This one does not block, since on a busy machine a long series takes over a minute.
  const audited = JSON.parse(
    await new Promise<string>((resolve) => {
      execFile(process.execPath, [cli, "audit", ...paths, "--json"], (_, stdout) =>
        resolve(stdout),
      );
    }),
  );
  expect(audited.error).toBeUndefined();
  const checkpoints: { path: string; clean: boolean; verdict: string }[] = audited.checkpoints;
  const all: Record<string, string>[] = audited.findings;
  return new Map(
    checkpoints.map(({ path, clean, verdict }) => {
      const findings = all
        .filter(({ file }) => file === path)
        .map(({ severity, kind }) => `${severity} ${kind}`);
      return [relative(folder, path).replaceAll("\\", "/"), { findings, clean, verdict }];
    }),
  );
}
