// Writes the records of a job that never ran, for tests and benchmarks at sizes that cannot run here.
import { closeSync, mkdirSync, openSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";

const STARTED = 1_790_000_000;
const STEP_SECONDS = 0.5;
const START_UP_SECONDS = 40;
const LAYERS = 50;
/** How many times a process records its layer ranges, at most. */
const MEASURED_STEPS = 10;

/**
 * One rank is killed at 60% of the steps, and the job resumes from its save at 50%. With `thinned`,
 * the ranks above 0 are thinned as the probe thins them, and otherwise every rank records all.
 * @param {string} folder
 * @param {{ ranks: number, steps: number, thinned?: boolean }} size
 */
export function generateRun(folder, { ranks, steps, thinned = false }) {
  mkdirSync(folder, { recursive: true });
  const [savedAt, killedAt] = [Math.floor(steps * 0.5), Math.floor(steps * 0.6)];
  const victim = Math.floor(ranks * 0.7);
  const restart = STARTED + START_UP_SECONDS + killedAt * STEP_SECONDS + 10;
  for (let rank = 0; rank < ranks; rank++) {
    const allowance = thinned && rank > 0 ? Math.max(2 ** 22 / (ranks - 1), 2 ** 12) : Infinity;
    const job = { folder, rank, ranks, savedAt, allowance };
    const ending = rank === victim ? "killed" : "peer";
    writeProcess({ ...job, restarts: 0, time: STARTED, first: 0, last: killedAt, ending });
    writeProcess({ ...job, restarts: 1, time: restart, first: savedAt, last: steps, ending: "" });
  }
  return { victim, savedAt, killedAt };
}

/** @param {Record<string, any>} process */
function writeProcess({
  folder,
  rank,
  ranks,
  savedAt,
  allowance,
  restarts,
  time,
  first,
  last,
  ending,
}) {
  const id = `rank${rank}-0000000${restarts}`;
  const file = openSync(join(folder, `${id}.ulpscope.jsonl`), "w");
  let [seq, text, stepBytes, layerBytes, layersDue] = [0, "", 0, 0, 0];
  /** @param {string} type @param {object} fields */
  const emit = (type, fields) => {
    const line = `${JSON.stringify({ type, seq: seq++, time, ...fields })}\n`;
    text += line;
    if (text.length > 2 ** 20) text = text.slice(writeSync(file, text));
    return line.length;
  };

  const place = {
    host: `node${rank >> 3}`,
    pid: 1000 + rank,
    script: "/jobs/train.py",
    cwd: "/jobs",
  };
  emit("start", { format: 1, process: id, rank, worldSize: ranks, ...place, versions: {} });
  emit("placement", { restarts });
  time += START_UP_SECONDS;
  emit("model", { model: "Model", layers: MODEL });
  const path = "/jobs/latest.pt";
  if (first > 0) emit("restore", { source: "file", step: first, path, loadedAt: time });
  for (let step = first; step < last; step++) {
    time += STEP_SECONDS;
    const stride = 2 ** Math.floor(stepBytes / allowance);
    if (step % stride === 0 || step === first || step >= last - Math.min(stride, 64)) {
      stepBytes += emit("step", { step, ...metricsOf(step) });
    }
    if ((step - first) % Math.ceil((last - first) / MEASURED_STEPS) === 0 && time >= layersDue) {
      const size = emit("layers", { step, model: "Model", layers: MEASURES });
      layerBytes += size;
      layersDue = time + Math.max(1, size / 20_000) * 2 ** Math.floor(layerBytes / allowance);
    }
    if (rank === 0 && step + 1 === savedAt)
      emit("checkpoint", { action: "save", path, step: savedAt });
  }
  if (ending === "killed") {
    const pulse = { time, step: last, phase: "forward", since: time };
    writeFileSync(join(folder, `${id}.pulse`), `${JSON.stringify(pulse)}\n`);
  } else {
    time += 1;
    const error = ending ? "RuntimeError: Connection closed by peer" : undefined;
    if (error) emit("failure", { kind: "peer", error, step: last, phase: "backward" });
    emit("end", { steps: last, exitCode: error ? 1 : 0, error });
  }
  writeSync(file, text);
  closeSync(file);
}

/** With as many digits as real ones. @param {number} step */
function metricsOf(step) {
  const loss = Math.fround(2 + 8 / Math.sqrt(1 + step / 50) + 0.1 * Math.sin(step * 12.9898));
  const lossScale = 2 ** (15 + (Math.floor(step / 2000) % 2));
  if (step % 4000 === 3999) return { loss, gradNorm: "Infinity", lossScale, skipped: true };
  return { loss, gradNorm: 1 + Math.sin(step) / 3, lossScale };
}

const MODEL = Array.from({ length: LAYERS }, (_, index) => ({
  module: index ? `blocks.${index}` : "",
  class: "Linear",
  parameterCount: 4096 * 4096,
}));

/** @param {string} name */
function tensor(name) {
  return {
    name,
    dtype: "float16",
    shape: [4096, 4096],
    min: -3.140625,
    max: 2.71875,
    nan: 0,
    inf: 0,
  };
}

const MEASURES = MODEL.map(({ module }) => ({
  module,
  compute: "float16",
  inputs: [tensor("input")],
  outputs: [tensor("output")],
  parameters: [{ ...tensor("weight"), state: [tensor("exp_avg")] }],
}));
