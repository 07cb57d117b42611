// npm's `prepare`, which builds a package that is installed from a git URL.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { root } from "./paths.mjs";
import { npm, run } from "./shell.mjs";

// Under `npm install --global`, npm leaves the clone without its development packages.
if (!existsSync(join(root, "node_modules", "esbuild"))) {
  npm(["ci", "--ignore-scripts", "--include=dev", "--global=false", "--prefix", root]);
}
run(process.execPath, ["scripts/build.mjs"]);
