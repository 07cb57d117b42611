// The cost of explaining a spike.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "spikes.py")]);
