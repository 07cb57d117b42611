// Writes the .vsix, the npm tarball and the wheel into release/.
import { mkdirSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { packageExtension } from "./package-extension.mjs";
import { root, venvPython } from "./paths.mjs";
import { setup } from "./setup.mjs";
import { announce, npm, run } from "./shell.mjs";

const release = join(root, "release");
const { version } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));

// Files left by an earlier build would be packed too.
for (const stale of [release, join(root, "dist")]) rmSync(stale, { recursive: true, force: true });
setup();
mkdirSync(release);

announce("Packaging");
packageExtension(join(release, `ulpscope-${version}.vsix`));
npm(["pack", "--ignore-scripts", "--loglevel=warn", "--pack-destination", release]);
run(venvPython, ["-m", "build", "--wheel", "--outdir", release, "python"]);
announce(`Wrote to release/: ${readdirSync(release).join(", ")}`);
