// The probe's cost on the reference model. Arguments go on to probe.py.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "probe.py"), ...process.argv.slice(2)]);
