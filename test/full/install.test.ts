// Every way to install the command and the probe, from the last commit and outside the checkout.
import { execFile } from "node:child_process";
import { mkdirSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { beforeAll, expect, test } from "vitest";
import { caseScript } from "../debug/trainer";
import { fixtures, root, scratch, venvPython } from "../paths";

const SLOW = 900_000;
const gitUrl = `git+${pathToFileURL(root)}`;
const release = scratch();

async function run(command: string, args: string[], options = {}): Promise<string> {
  const settings = { cwd: release, maxBuffer: 1 << 26, ...options };
  const done = await promisify(execFile)(command, args, settings).catch((error) => {
    if (error.code === 1 && args.includes("--json")) return error; // a finding
    throw error;
  });
  return done.stdout;
}

const released = (suffix: string) =>
  join(release, readdirSync(release).find((name) => name.endsWith(suffix)) ?? suffix);

beforeAll(async () => {
  await run("npm", ["pack", "--ignore-scripts", root]);
  await run(venvPython, ["-m", "build", "--wheel", "--outdir", release, join(root, "python")]);
}, SLOW);

/** A new environment that borrows the test's torch, and nothing of the checkout. */
async function pythonWith(source: string): Promise<string> {
  const venv = scratch();
  await run(venvPython, ["-m", "venv", venv]);
  const python = join(venv, "bin", "python");
  await run(python, ["-m", "pip", "install", source]);
  const packagesOf = async (it: string) =>
    (await run(it, ["-c", "import site; print(site.getsitepackages()[0])"])).trim();
  writeFileSync(join(await packagesOf(python), "torch.pth"), await packagesOf(venvPython));
  expect(await run(python, ["-c", "import ulpscope; print(ulpscope.__file__)"])).toContain(venv);
  return python;
}

async function commandFrom(source: string): Promise<string> {
  const prefix = scratch();
  mkdirSync(join(prefix, "lib"));
  await run("npm", ["install", "--global", "--prefix", prefix, source]);
  return join(prefix, "bin", "ulpscope");
}

test.each([
  ["the tarball and the wheel", () => released(".tgz"), () => released(".whl")],
  ["a git URL", () => gitUrl, () => `${gitUrl}#subdirectory=python`],
])(
  "the main job runs from %s",
  async (_, commandSource, probeSource) => {
    const [ulpscope, python] = [
      await commandFrom(commandSource()),
      await pythonWith(probeSource()),
    ];
    const cwd = scratch();
    await run(python, ["-m", "ulpscope", "--dir", "run", caseScript("steady_overflow")], { cwd });
    const json = async (...args: string[]) =>
      JSON.parse(await run(ulpscope, [...args, "--json"], { cwd }));

    expect((await json("report", "run")).findings).toMatchObject([{ module: "blocks.2.down" }]);
    await json("report", "run", "--html", "report.html");
    expect(statSync(join(cwd, "report.html")).size).toBeGreaterThan(10_000);
    const vectors = join(fixtures, "vectors", "hopper", "codes.safetensors");
    expect((await json("check", vectors, "--tensor", "input/tiles")).results).not.toEqual([]);
    expect((await json("lint", caseScript("case_08"))).findings).toMatchObject([{ line: 31 }]);
  },
  SLOW,
);
