// `node scripts/typescript.mjs FILE.ts` runs a script that drives the editor as the tests do.
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { buildSync } from "esbuild";
import { tools } from "./paths.mjs";
import { run } from "./shell.mjs";

export function runTypeScript(file) {
  // One folder below the root, where paths.mjs expects to be.
  const outfile = join(tools, `${basename(file, ".ts")}.mjs`);
  const options = { bundle: true, platform: "node", format: "esm", packages: "external" };
  buildSync({ ...options, entryPoints: [file], outfile });
  run(process.execPath, [outfile]);
}

if (process.argv[1] === fileURLToPath(import.meta.url)) runTypeScript(process.argv[2]);
