// Times `ulpscope check`, start-up and reading included, against eager torch's loop alone.
import { execFileSync, spawnSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { root, venvPython } from "../scripts/paths.mjs";

const RUNS = 3;
// Preloaded with --require: --import would start the ES module loader in every thread.
const REPORT_USAGE = `if (require("node:worker_threads").isMainThread)
  process.on("exit", () => console.error(JSON.stringify(process.resourceUsage())));`;

const folder = mkdtempSync(join(tmpdir(), "ulpscope-bench-"));
const preload = join(folder, "report-usage.cjs");

const rounded = (value) => Number(value.toFixed(2));

function timeCheck(file, ...flags) {
  const args = ["--require", preload, join(root, "dist", "cli.js"), "check", file];
  const runs = Array.from({ length: RUNS }, () => {
    const started = performance.now();
    const run = spawnSync(process.execPath, [...args, "--tensor", "w", "--json", ...flags]);
    const seconds = rounded((performance.now() - started) / 1000);
    if (run.status !== 0) throw new Error(`The check failed: ${run.stdout}${run.stderr}`);
    const { maxRSS, userCPUTime, systemCPUTime } = JSON.parse(run.stderr);
    const cpu = rounded((userCPUTime + systemCPUTime) / 1e6);
    return { seconds, cpu, MB: Math.round(maxRSS / 1024), results: JSON.parse(run.stdout).results };
  });
  return runs.reduce((a, b) => (b.seconds < a.seconds ? b : a));
}

async function timeProducts(path) {
  const [started, cpuBefore] = [performance.now(), process.cpuUsage()];
  const workerData = { name: "rankLayer", input: { location: { path } } };
  const worker = new Worker(join(root, "dist", "worker.js"), { workerData });
  worker.on("message", ({ type, message }) => {
    if (type === "failed") throw new Error(message);
  });
  await once(worker, "exit");
  const { user, system } = process.cpuUsage(cpuBefore);
  return {
    seconds: rounded((performance.now() - started) / 1000),
    cpu: rounded((user + system) / 1e6),
  };
}

const file = (name) => join(folder, `${name}.safetensors`);
try {
  writeFileSync(preload, REPORT_USAGE);
  const script = join(root, "bench", "quantizers_baseline.py");
  const torch = JSON.parse(execFileSync(venvPython, [script, folder], { encoding: "utf8" }));
  const table = {};
  for (const [family, baseline] of Object.entries(torch)) {
    const { results, ...ours } = timeCheck(file("large"), "--recipe", `${family}:float8_e4m3fn`);
    if (Math.abs(results[0].sqnrDb - baseline.sqnrDb) > 0.01) throw new Error("The SQNRs differ.");
    const speedUp = rounded(baseline.seconds / ours.seconds);
    table[`1 GiB bf16, ${family}`] = { ...ours, torch: rounded(baseline.seconds), speedUp };
  }
  const options = ["--recipe", "all", "--offsets", "1024,4096", "--amax-history", "2"];
  const { results, ...all } = timeCheck(file("weight"), ...options);
  table[`4096 x 4096, ${results.length} recipes`] = all;
  table["4096 x 4096, products of 2,048 tokens"] = await timeProducts(file("layer"));
  console.table(table);
} finally {
  rmSync(folder, { recursive: true, force: true });
}
