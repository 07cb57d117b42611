// What the profiler blames in healthy fine-tuning. Arguments go on to false_alarms.py.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "false_alarms.py"), ...process.argv.slice(2)]);
