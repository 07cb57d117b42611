import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = dirname(dirname(fileURLToPath(import.meta.url)));
export const venv = join(root, ".venv");
export const venvPython = join(
  venv,
  process.platform === "win32" ? "Scripts/python.exe" : "bin/python",
);
/** Downloads that outlive a clean build: code-server and the probe's own websockets. */
export const tools = join(root, ".tools");
