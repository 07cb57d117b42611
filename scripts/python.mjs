import { spawnSync } from "node:child_process";
import { onPath, quit } from "./shell.mjs";

/** A Python new enough for the probe: $PYTHON if it is set, else the first on PATH. */
export function findPython() {
  const candidates = process.env.PYTHON ? [process.env.PYTHON] : ["python3", "python"].map(onPath);
  const newEnough = (python) =>
    python &&
    spawnSync(python, ["-c", "import sys; sys.exit(sys.version_info < (3, 10))"]).status === 0;
  return (
    candidates.find(newEnough) ??
    quit("Python 3.10 or later is needed. Put it on PATH, or set PYTHON to its path.")
  );
}
