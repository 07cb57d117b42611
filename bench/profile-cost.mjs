// The cost of a precision profile. Arguments go on to profile_cost.py.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "profile_cost.py"), ...process.argv.slice(2)]);
