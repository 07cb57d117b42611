// What thinning a full record costs the trainer.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "thinning.py")]);
