import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";
import { endpointFiles, readEndpoint } from "../../src/node/run/endpoints";
import { RunFolder } from "../../src/node/run/folder";
import type { Endpoint } from "../../src/protocol/wire";
import type { ProcessState } from "../../src/run/process";
import { fixtures, root, venvPython } from "../paths";

/** Only catches hangs. */
export const PATIENCE = { timeout: 150_000, interval: 50 };

export const UNTIL_TOLD = join(root, "test", "debug", "until_told.py");
/** A script that needs no torch. It runs until there is a file "finish" in its working directory. */
export const IDLE = "import os, time\nwhile not os.path.exists('finish'):\n    time.sleep(0.02)\n";
export const STEPPING = join(root, "test", "debug", "stepping.py");

/** The number of the line that ends in this comment. */
export function lineOf(script: string, comment: string): number {
  const lines = readFileSync(script, "utf8").split("\n");
  return lines.findIndex((line) => line.endsWith(`# ${comment}`)) + 1;
}

export const caseScript = (name: string) => join(fixtures, "cases", `${name}.py`);

/** Runs `python -m ulpscope ...args` until it exits or the test ends. Resolves to its exit code. */
export function runTrainer(args: string[], cwd?: string, variables = {}): Promise<number | null> {
  const env = { ...process.env, ...variables };
  const child = spawn(venvPython, ["-m", "ulpscope", ...args], { cwd, env, stdio: "ignore" });
  onTestFinished(() => void child.kill("SIGKILL"));
  return new Promise((resolve) => child.on("exit", resolve));
}

export function endpointIn(runDir: string): Promise<Endpoint> {
  return vi.waitFor(async () => {
    const [file] = await endpointFiles(runDir);
    if (!file) throw new Error(`No endpoint in ${runDir}`);
    return readEndpoint(file);
  }, PATIENCE);
}

/** Follows the record in `runDir` until `condition` holds. */
export function recorded(
  runDir: string,
  condition: (process: ProcessState) => unknown,
): Promise<ProcessState> {
  const run = new RunFolder(runDir);
  return vi.waitFor(async () => {
    await run.refresh();
    const [process] = run.processes;
    if (!process || !condition(process)) throw new Error(`The record never showed ${condition}`);
    return process;
  }, PATIENCE);
}
