// `npm run bench` runs every benchmark, and `npm run bench -- probe` runs bench/probe.mjs.
import { readdirSync } from "node:fs";
import { cpus } from "node:os";
import { join } from "node:path";
import { root } from "./paths.mjs";
import { setup } from "./setup.mjs";
import { announce, quit, run } from "./shell.mjs";

const all = readdirSync(join(root, "bench"))
  .filter((file) => file.endsWith(".mjs"))
  .map((file) => file.slice(0, -".mjs".length));
const chosen = process.argv.length > 2 ? process.argv.slice(2) : all;
const unknown = chosen.find((name) => !all.includes(name));
if (unknown) quit(`There is no benchmark ${unknown}. Choose from: ${all.join(", ")}.`);

setup();
for (const name of chosen) {
  announce(`${name}, on ${cpus().length} cores of ${cpus()[0]?.model}`);
  run(process.execPath, [join("bench", `${name}.mjs`)]);
}
