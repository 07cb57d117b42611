// What the editor shows for the example, in a terminal: the stop, and the failing layer's check.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { printLiveCheck } from "../src/cli/check";
import type { ProbeClient } from "../src/node/run/client";
import { connectToEndpoint, endpointFiles, readEndpoint } from "../src/node/run/endpoints";
import { defaultRunDir } from "../src/node/run/launch";
import type { EventOf } from "../src/protocol/events";

async function main(python: string, cwd: string): Promise<void> {
  const runDir = defaultRunDir(cwd, { program: "train.py" });
  const args = ["-m", "ulpscope", "--dir", runDir, "--wait", "--on-fault", "exit", "train.py"];
  const trainer = spawn(python, args, { cwd, stdio: "inherit" });
  const exited = once(trainer, "exit");
  try {
    const probe = await attach(runDir, () => trainer.exitCode === null);
    const { model, module } = (await firstFault(probe)).frames[0] ?? {};
    if (model === undefined || module === undefined) throw new Error("The fault is in no layer.");

    console.log(`\nStopped in ${module}. What each format would do to that layer:\n`);
    await printLiveCheck(await probe.tensors({ model, module }, new AbortController().signal));
    console.log();
    probe.close();
    await exited;
    console.log(`\nTo read the record again: node dist/cli.js report ${runDir}`);
  } finally {
    trainer.kill();
  }
}

async function attach(runDir: string, isRunning: () => boolean): Promise<ProbeClient> {
  while (isRunning()) {
    const [file] = await endpointFiles(runDir);
    if (file) return connectToEndpoint(await readEndpoint(file));
    await sleep(50);
  }
  throw new Error("The trainer ended before it listened.");
}

function firstFault(probe: ProbeClient): Promise<EventOf<"stopped">> {
  return new Promise((resolve, reject) => {
    probe.closed.then(() => reject(new Error("The run ended without a NaN or an Inf.")));
    probe
      .subscribe(
        0,
        (event) => event.type === "stopped" && event.reason === "fault" && resolve(event),
      )
      .then(() => probe.request("setBreakpoints", { breakpoints: [{ id: 1, on: "nonFinite" }] }))
      .then(() => probe.request("ready", {}))
      .catch(reject);
  });
}

const [python = "python3", example = "."] = process.argv.slice(2);
main(python, example).catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
