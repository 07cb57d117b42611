// The Python environments in .tools/, for tests whose versions clash with those of .venv.
import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { join, relative } from "node:path";
import { tools, venv, venvPython } from "./paths.mjs";
import { announce, onPath, run } from "./shell.mjs";

/** A Python with the oldest torch that the probe supports. */
export function oldestPython() {
  return environment("python-3.10", "3.10", "oldest", ["-e", "python"]);
}

/** A Python with the current releases of the trainers. `--exec` brings the probe into it. */
export function trainersPython() {
  return environment("trainers", "3.12", "trainers", []);
}

/** Installs what is missing of an environment, and returns its Python. */
function environment(folder, version, set, more) {
  const prefix = join(tools, folder);
  const python = join(prefix, relative(venv, venvPython));
  const requirements = `python/requirements-${set}.txt`;
  announce(`Installing Python ${version} and ${requirements} into .tools/`);
  if (!existsSync(python)) {
    // uv downloads a missing Python from GitHub, which a mirror of the registries does not serve.
    const isThere = spawnSync(venvPython, ["-m", "uv", "python", "find", version]).status === 0;
    const conda = !isThere && process.platform !== "win32" && onPath("micromamba");
    const channel = ["--override-channels", "-c", "conda-forge"];
    if (conda) run(conda, ["create", "-y", "-p", prefix, ...channel, `python=${version}`]);
    else uv("venv", "--python", version, prefix);
  }
  uv("pip", "install", "--python", python, "-r", requirements, ...more);
  return python;
}

function uv(...args) {
  run(venvPython, ["-m", "uv", ...args]);
}
