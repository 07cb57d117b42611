// Installs what is missing, and builds. It runs before node_modules exists, so it imports none.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { trainersPython } from "./environments.mjs";
import { root, venv, venvPython } from "./paths.mjs";
import { findPython } from "./python.mjs";
import { announce, npm, run } from "./shell.mjs";

export function setup({ full = false } = {}) {
  whenChanged(["package-lock.json"], join(root, "node_modules", ".installed"), () => {
    announce("Installing the npm packages");
    npm(["ci", "--ignore-scripts"]);
  });
  if (!existsSync(venvPython)) {
    announce("Making .venv/");
    run(findPython(), ["-m", "venv", venv]);
  }
  installPython("dev", "torch and the test libraries (a few GB)");
  if (full) {
    installPython("full", "the libraries of the slow tests");
    trainersPython();
  }
  announce("Building");
  run(process.execPath, ["scripts/build.mjs"]);
}

function installPython(set, what) {
  const requirements = `python/requirements-${set}.txt`;
  whenChanged([requirements, "python/pyproject.toml"], join(venv, `.installed-${set}`), () => {
    announce(`Installing the probe, ${what}`);
    const packages = ["-r", requirements, "-e", "python"];
    run(venvPython, ["-m", "pip", "install", "uv"]);
    // uv is many times faster, but does not read pip's settings for mirrors and certificates.
    const uv = ["-m", "uv", "pip", "install", "--python", venvPython, ...packages];
    if (spawnSync(venvPython, uv, { cwd: root, stdio: "inherit" }).status !== 0) {
      announce("uv could not install them. Trying pip");
      run(venvPython, ["-m", "pip", "install", ...packages]);
    }
  });
}

/** Does the work unless it was finished before, with the same input files. */
function whenChanged(inputs, stamp, work) {
  const hash = createHash("sha256");
  for (const input of inputs) hash.update(readFileSync(join(root, input)));
  const digest = hash.digest("hex");
  if (existsSync(stamp) && readFileSync(stamp, "utf8") === digest) return;
  work();
  writeFileSync(stamp, digest);
}

if (process.argv[1] === fileURLToPath(import.meta.url)) setup();
