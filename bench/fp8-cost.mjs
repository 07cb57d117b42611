// The cost and the accuracy of `ulpscope check RUN` on distilgpt2. Arguments go on to fp8_cost.py.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "fp8_cost.py"), ...process.argv.slice(2)]);
