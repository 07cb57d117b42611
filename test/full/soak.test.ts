// A long run, under editors that attach and are killed over and over.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { expect, test } from "vitest";
import { RunFolder } from "../../src/node/run/folder";
import { RemoteRun } from "../../src/node/run/remote";
import { findingsOf } from "../../src/run/run";
import { Adapter } from "../debug/adapter";
import { endpointIn, PATIENCE, runTrainer } from "../debug/trainer";
import { scratch } from "../paths";

const HOUR = 3_600_000;
/** They share a line and a cause, so they are one finding. */
const FAULTS = {
  count: 10,
  step: 5000,
  lastStep: 95_000,
  module: "parts.0",
  otherModules: Array.from({ length: 9 }, (_, i) => `parts.${i + 1}`),
};

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");

function heapMib(): number {
  collectGarbage();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return (heapUsed + arrayBuffers) / 2 ** 20;
}

/** Dies while the run goes on, at a pause, or at a breakpoint on a layer. */
async function visit(runDir: string, nth: number): Promise<void> {
  const editor = await Adapter.begin("attach", { runDir });
  if (nth % 3 === 1) await editor.pauseRequest({ threadId: 1 });
  if (nth % 3 === 2) await editor.breakOn({ name: "layer:parts.*" });
  if (nth % 3 > 0) {
    await editor.stop();
    await editor.print("absmax(model.parts[0].weight)");
  }
  await editor.kill();
}

test(
  "100,000 steps leave both sides' memory flat, and lose no finding",
  async () => {
    const folder = scratch();
    const runDir = join(folder, "run");
    let exitCode: number | null | undefined;
    void runTrainer(["--dir", runDir, join(import.meta.dirname, "soak.py")], folder).then(
      (code) => {
        exitCode = code;
      },
    );
    // What the sidebar holds for a run: one follows the socket, and one the record.
    const followers = [await RemoteRun.connect(await endpointIn(runDir)), new RunFolder(runDir)];
    const stepNow = () => followers[0]?.processes[0]?.metrics.latestStep ?? 0;
    const heaps = new Map<number, number>();
    let visits = 0;
    while (exitCode === undefined) {
      if (stepNow() < 95_000) await visit(runDir, visits++);
      await setTimeout(2000);
      for (const follower of followers) await follower.refresh();
      heaps.set(Math.floor(stepNow() / 10_000), heapMib());
    }

    expect(exitCode).toBe(0);
    for (const follower of followers) {
      await expect
        .poll(async () => follower.refresh().then(() => follower.processes[0]?.end), PATIENCE)
        .toMatchObject({ steps: 100_000 });
      // On batches of two, the loss does spike now and then.
      const findings = findingsOf(follower.processes).map((it) => it.finding);
      expect(findings.filter((it) => it.severity !== "info")).toMatchObject([FAULTS]);
      expect(findings.length).toBeLessThan(10);
      expect(findings.map((it) => it.message).join()).not.toContain("The script wrote");
    }
    const peaks: number[] = JSON.parse(readFileSync(join(folder, "peaks.json"), "utf8"));
    const growth = (mib: number[]) => (mib.at(-1) as number) - (mib[4] as number);
    const rounded = (mib: number[]) => mib.map((it) => it.toFixed(1)).join(" ");
    console.log(`${visits} editors died. MiB by 10,000 steps:`);
    console.log(`trainer ${rounded(peaks)}\neditor ${rounded([...heaps.values()])}`);
    expect(visits).toBeGreaterThan(20);
    expect(growth(peaks)).toBeLessThan(4);
    expect(growth([...heaps.values()])).toBeLessThan(8);
  },
  HOUR,
);
