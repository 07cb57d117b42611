import { existsSync } from "node:fs";
import { join, relative } from "node:path";
import { tools, venv, venvPython } from "./paths.mjs";
import { announce, onPath, run } from "./shell.mjs";

const VERSION = "3.10";
const prefix = join(tools, `python-${VERSION}`);
const python = join(prefix, relative(venv, venvPython));

/** A Python with the oldest torch that the probe supports. Installs it into .tools/ if need be. */
export function oldestPython() {
  announce(`Installing Python ${VERSION} and python/requirements-oldest.txt into .tools/`);
  if (!existsSync(python)) {
    // uv downloads a missing Python from GitHub, which a mirror of the registries does not serve.
    const conda = process.platform !== "win32" && onPath("micromamba");
    const channel = ["--override-channels", "-c", "conda-forge"];
    if (conda) run(conda, ["create", "-y", "-p", prefix, ...channel, `python=${VERSION}`]);
    else uv("venv", "--python", VERSION, prefix);
  }
  uv("pip", "install", "--python", python, "-r", "python/requirements-oldest.txt", "-e", "python");
  return python;
}

function uv(...args) {
  run(venvPython, ["-m", "uv", ...args]);
}
