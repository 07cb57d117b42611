// The probe's cost on the reference model. Arguments go on to peak_memory.py.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "peak_memory.py"), ...process.argv.slice(2)]);
