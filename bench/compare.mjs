// How long `ulpscope compare` takes on two unthinned records of a million steps.
import { spawnSync } from "node:child_process";
import { appendFileSync, mkdirSync, mkdtempSync, rmSync, statSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root } from "../scripts/paths.mjs";

const STEPS = 1_000_000;
const PARTS_AT = 900_000;
const TARGET_SECONDS = 5;

/** @param {string} folder @param {number} drift */
function writeRun(folder, drift) {
  mkdirSync(folder);
  const file = join(folder, "rank0-00000000.ulpscope.jsonl");
  let [seq, text] = [0, ""];
  /** @param {string} type @param {object} fields */
  const emit = (type, fields) => {
    text += `${JSON.stringify({ type, seq, time: 1_790_000_000.123 + seq++ / 2, ...fields })}\n`;
  };
  const place = { host: "node", pid: 1, script: "/train.py", cwd: "/", versions: {} };
  emit("start", { format: 1, process: "rank0-00000000", rank: 0, worldSize: 1, ...place });
  for (let step = 0; step < STEPS; step++) {
    const noise = Math.sin(step) / 10 + (step >= PARTS_AT ? drift : 0);
    const loss = Math.fround(2 + 100 / (step + 20) + noise);
    emit("step", { step, loss, gradNorm: 1, unclippedGradNorm: 1.5 + noise, learningRate: 0.0003 });
    if (step % 1024 === 0) {
      const outputs = [{ name: "output", dtype: "bfloat16", shape: [8], min: -loss, max: loss }];
      const layers = Array.from({ length: 50 }, (_, at) => ({ module: `blocks.${at}`, outputs }));
      emit("layers", { step, model: "Net", layers });
      appendFileSync(file, text);
      text = "";
    }
  }
  emit("end", { steps: STEPS });
  appendFileSync(file, text);
  return statSync(file).size;
}

const folder = mkdtempSync(join(tmpdir(), "ulpscope-bench-"));
try {
  const [a, b] = [join(folder, "a"), join(folder, "b")];
  const size = writeRun(a, 0);
  writeRun(b, 0.1);
  // The command reports its own CPU time, which a busy machine changes little.
  const report =
    "data:text/javascript,process.on('exit',()=>console.error(JSON.stringify(process.cpuUsage())))";
  const started = performance.now();
  const args = ["--import", report, join(root, "dist", "cli.js"), "compare", a, b, "--json"];
  const { stdout, stderr } = spawnSync(process.execPath, args);
  const seconds = (performance.now() - started) / 1000;
  const { step } = JSON.parse(stdout.toString()).firstDifference;
  if (step !== PARTS_AT) throw new Error(`The runs part at step ${PARTS_AT}, and not at ${step}.`);
  const { user, system } = JSON.parse(stderr.toString());
  console.log(
    `Two records of ${Math.round(size / 1e6)} MB: ${seconds.toFixed(1)} s, and ${((user + system) / 1e6).toFixed(1)} s of CPU. The target is ${TARGET_SECONDS} s.`,
  );
} finally {
  rmSync(folder, { recursive: true });
}
