import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { cli, root, scratch, venvPython } from "../paths";

export interface Outcome {
  counted: string[];
  converted: string[];
  /** Why each other layer was not counted. */
  kept: Record<string, string>;
  /** The relative change of the model's output by the swaps alone. */
  drift?: number;
}

export async function runOfferedCode(which: "small" | "hub"): Promise<Record<string, Outcome>> {
  const args = [join(root, "test", "quantize", "offered_code.py"), which, process.execPath, cli];
  const { stdout } = await promisify(execFile)(venvPython, args, { cwd: scratch() });
  return JSON.parse(stdout.trim().split("\n").at(-1) as string);
}
