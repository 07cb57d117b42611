// npm's `prepare`, which builds a package that is installed from a git URL.
import { existsSync, mkdirSync, realpathSync, unlinkSync } from "node:fs";
import { basename, join } from "node:path";
import { root } from "./paths.mjs";
import { npm, run } from "./shell.mjs";

// Under --global, npm prepares its clone with a second global install. That leaves the clone
// without its development packages.
if (!existsSync(join(root, "node_modules", "esbuild"))) {
  npm(["ci", "--ignore-scripts", "--include=dev", "--global=false", "--prefix", root]);
}
run(process.execPath, ["scripts/build.mjs"]);

// It also puts a link to the clone where the package is to go, and then deletes the clone.
if (process.env.npm_config_global === "true" && basename(root).startsWith("git-clone")) {
  const lib = process.platform === "win32" ? "" : "lib";
  const installed = join(process.env.npm_config_global_prefix, lib, "node_modules", "ulpscope");
  if (existsSync(installed) && realpathSync(installed) === realpathSync(root)) {
    unlinkSync(installed);
    mkdirSync(installed);
  }
}
