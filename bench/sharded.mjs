// What a diagnosis of a sharded model costs, at two sizes.
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";
import { run } from "../scripts/shell.mjs";

run(venvPython, [join(root, "bench", "sharded.py")]);
