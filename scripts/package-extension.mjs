import { cpSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { extensionPage } from "./manual.mjs";
import { root } from "./paths.mjs";
import { tool } from "./shell.mjs";

const PARTS = ["package.json", ".vscodeignore", "LICENSE", "media", "dist"];
const FLAGS = ["--no-dependencies", "--allow-missing-repository", "--no-rewrite-relative-links"];

/** Packs dist/, as last built, into a .vsix. */
export function packageExtension(outFile) {
  // From a copy: vsce lists every file before it ignores any, which takes 30 s in .venv/.
  const cwd = mkdtempSync(join(tmpdir(), "ulpscope-vsix-"));
  process.on("exit", () => rmSync(cwd, { recursive: true, force: true }));
  for (const part of PARTS) cpSync(join(root, part), join(cwd, part), { recursive: true });
  writeFileSync(join(cwd, "README.md"), extensionPage());
  const stdio = ["ignore", "ignore", "inherit"];
  tool("vsce", ["package", ...FLAGS, "--out", resolve(outFile)], { cwd, stdio });
}

if (process.argv[1] === fileURLToPath(import.meta.url)) packageExtension(process.argv[2]);
