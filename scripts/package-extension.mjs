import { fileURLToPath } from "node:url";
import { tool } from "./shell.mjs";

/** Packs dist/, as last built, into a .vsix. */
export function packageExtension(outFile) {
  const flags = ["--no-dependencies", "--allow-missing-repository", "--no-rewrite-relative-links"];
  tool("vsce", ["package", ...flags, "--out", outFile], { stdio: ["ignore", "ignore", "inherit"] });
}

if (process.argv[1] === fileURLToPath(import.meta.url)) packageExtension(process.argv[2]);
