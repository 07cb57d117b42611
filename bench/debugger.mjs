// Through the debug adapter, on the reference model: what a layer breakpoint costs, and how long
// after a fault the editor hears of the stop. Audits are off, so each stop has the most to replay.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, rmSync } from "node:fs";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as delay } from "node:timers/promises";
import { DebugClient } from "@vscode/debugadapter-testsupport";
import { root, venvPython } from "../scripts/paths.mjs";

const ROUNDS = 12;
const FAULTS = 5;
const THREADS = [...new Set([1, availableParallelism()])];
const TARGET_SECONDS = 1;
const ONE = "model.layers.2.mlp.down_proj";
/** In the order of the trainer's faults, each with the layer that it begins in. */
const ORIGINS = { backward: "model.layers.2.mlp.act_fn", forward: ONE };

/** They take turns step by step. None ever stops, and a step that is no one's turn hears nothing. */
const BREAKPOINTS = [
  { label: "No layer breakpoint" },
  { label: "One layer, no statistic", layer: ONE, test: "loss < 0" },
  { label: "One layer, underflow(grad, e4m3)", layer: ONE, test: "underflow(grad, e4m3) > 1" },
  { label: "All 29 linear layers, absmax(output)", layer: "Linear", test: "absmax(output) < 0" },
];
const turns = BREAKPOINTS.length;

const runDir = mkdtempSync(join(tmpdir(), "ulpscope-bench-"));
const script = [
  join(root, "bench", "debugger_trainer.py"),
  (ROUNDS + 1) * turns,
  FAULTS,
  ...THREADS,
];
const flags = ["-m", "ulpscope", "--dir", runDir, "--wait", "--no-audits"];
const trainer = spawn(venvPython, [...flags, ...script], { stdio: ["ignore", "pipe", "ignore"] });
const printed = [];
createInterface(trainer.stdout).on("line", (line) => printed.push(JSON.parse(line)));
const adapter = spawn(process.execPath, [join(root, "dist", "cli.js"), "dap"]);
const ended = once(trainer, "close");

try {
  const editor = await attach();
  const series = [];
  for (const phase of Object.keys(ORIGINS)) {
    for (const threads of THREADS) {
      const stops = [];
      for (let fault = 0; fault < FAULTS; fault++)
        stops.push(await timeStop(editor, phase, fault === FAULTS - 1));
      series.push({ phase, threads, stops });
    }
  }
  await ended;
  report(series);
} finally {
  for (const child of [trainer, adapter]) child.kill();
  await ended;
  rmSync(runDir, { recursive: true, force: true });
}

async function attach() {
  while (!readdirSync(runDir).some((name) => name.endsWith(".endpoint.json"))) await delay(50);
  const editor = new DebugClient("", "", "ulpscope");
  editor.connect(adapter.stdout, adapter.stdin);
  await editor.initializeRequest();
  await editor.attachRequest({ runDir });
  const breakpoints = BREAKPOINTS.flatMap(({ layer, test }, turn) => {
    const inTurn = `step % ${turns} == ${turn} and step < ${(ROUNDS + 1) * turns}`;
    return layer ? { name: layer, condition: `${inTurn} and ${test}` } : [];
  });
  await editor.setFunctionBreakpointsRequest({ breakpoints });
  await editor.configurationDoneRequest();
  return editor;
}

async function timeStop(editor, phase, withWhatIf) {
  const died = ended.then(() => Promise.reject(new Error("The trainer ended without a stop.")));
  await Promise.race([once(editor, "stopped"), died]);
  const now = Date.now() / 1000;
  const [top] = (await editor.stackTraceRequest({ threadId: 1 })).body.stackFrames;
  if (top.name !== ORIGINS[phase]) throw new Error(`It stopped in ${top.name}.`);
  const { failed, backwardEnded } = printed.at(-1);
  const stop = { script: backwardEnded - failed, probe: now - backwardEnded, total: now - failed };
  if (withWhatIf) {
    const { body } = await editor.customRequest("whatIf", {});
    stop.whatIf = `${(Date.now() / 1000 - now).toFixed(1)} s for ${body.replays} replays (${body.verdict})`;
  }
  // Keeps the weights as they are, so the next step fails again.
  await editor.customRequest("act", { action: "skip" });
  await editor.continueRequest({ threadId: 1 });
  return stop;
}

function median(numbers) {
  return numbers.toSorted((a, b) => a - b)[numbers.length >> 1];
}

function report(series) {
  const times = BREAKPOINTS.map((_, turn) =>
    printed.filter(({ step }) => step >= turns && step % turns === turn).map((it) => it.seconds),
  );
  const costs = BREAKPOINTS.map(({ label }, turn) => ({
    Breakpoint: label,
    "Least CPU ms a step": Math.round(1000 * Math.min(...times[turn])),
    "Median, relative": median(times[turn].map((it, round) => it / times[0][round])).toFixed(3),
  }));
  console.table(costs);
  const rows = series.map(({ phase, threads, stops }) => {
    const seconds = (key) => median(stops.map((stop) => stop[key])).toFixed(2);
    return {
      "Fault in": phase,
      Threads: threads,
      "The rest of the script's step, s": seconds("script"),
      "Then to the stop, s": seconds("probe"),
      "The first time": stops[0].probe.toFixed(2),
      "In all, s": seconds("total"),
      "What-if": stops.at(-1).whatIf,
    };
  });
  console.table(rows);
  console.log(`Times to the stop are medians of ${FAULTS}. The target is ${TARGET_SECONDS} s.`);
}
