// `npm run test:cuda`. It installs nothing, and arguments go on to run.py.
import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { root, venvPython } from "./paths.mjs";
import { findPython } from "./python.mjs";

const python = existsSync(venvPython) && !process.env.PYTHON ? venvPython : findPython();
const runner = join(root, "python", "tests", "cuda", "run.py");
const { status } = spawnSync(python, [runner, ...process.argv.slice(2)], { stdio: "inherit" });
process.exit(status ?? 1);
