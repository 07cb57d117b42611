import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root, venvPython } from "../scripts/paths.mjs";

export { root, venvPython };
export const cli = join(root, "dist", "cli.js");
export const fixtures = join(root, "test", "fixtures");

/** A new empty folder. `npm test` points the temporary directory at one that it removes. */
export function scratch(): string {
  return mkdtempSync(join(tmpdir(), "ulpscope-"));
}
