// Writes the records of a job that never ran, for tests and benchmarks at sizes that cannot run here.
import { closeSync, mkdirSync, openSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";

const STARTED = 1_790_000_000;
const STEP_SECONDS = 0.5;
const START_UP_SECONDS = 40;
const LAYERS = 50;
// These follow pacing.py, quota.py, thinning.py and heartbeat.py in python/ulpscope/link.
const RANK_0_BYTES = 2 ** 24;
const OTHER_RANKS_BYTES = 2 ** 24;
const LEAST_BYTES = 2 ** 14;
const RANKS_IN_FULL = 8;
const SHARE_IN_FULL = 0.25;
const SHARES = { step: 0.5, layers: 0.25, pace: 0.25 };
const RECENT_STEPS = 64;
const LAYER_BYTES_PER_SECOND = 20_000;

/**
 * One rank is killed at 60% of the steps, and the job resumes from its save at 50%. Layer ranges
 * are written as often as the probe would if audits cost nothing. With `thinned`, each record is
 * as large as the probe lets it grow before it thins it again. Otherwise it keeps every step too.
 * @param {string} folder
 * @param {{ ranks: number, steps: number, thinned?: boolean }} size
 */
export function generateRun(folder, { ranks, steps, thinned = false }) {
  mkdirSync(folder, { recursive: true });
  const [savedAt, killedAt] = [Math.floor(steps * 0.5), Math.floor(steps * 0.6)];
  const victim = Math.floor(ranks * 0.7);
  const restart = STARTED + START_UP_SECONDS + killedAt * STEP_SECONDS + 10;
  for (let rank = 0; rank < ranks; rank++) {
    const allowance = rank ? Math.max(OTHER_RANKS_BYTES / (ranks - 1), LEAST_BYTES) : RANK_0_BYTES;
    const stride = rank ? 2 ** (32 - Math.clz32((ranks - 1) / RANKS_IN_FULL)) : 1;
    const job = { folder, rank, ranks, savedAt, allowance, stride, thinned };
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
  stride,
  thinned,
  restarts,
  time,
  first,
  last,
  ending,
}) {
  const id = `rank${rank}-0000000${restarts}`;
  const file = openSync(join(folder, `${id}.ulpscope.jsonl`), "w");
  let [seq, text, layersDue] = [0, "", 0];
  const written = { step: 0, pace: 0, layers: 0 };
  /** @param {number} bytes */
  const strideAfter = (bytes) => (bytes < SHARE_IN_FULL * allowance ? 1 : stride);
  const stays = thinning(first, last, stride, allowance);
  /** @type {{ time: number, step: number }[]} */
  let leftOut = [];
  let lastKept = first;
  /** @param {string} type @param {object} fields */
  const emit = (type, fields, tail = "") => {
    const line = `${JSON.stringify({ type, seq: seq++, time, ...fields }).slice(0, -1)}${tail}}\n`;
    text += line;
    if (text.length > 2 ** 20) text = text.slice(writeSync(file, text));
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
  emit("sources", { files: [{ file: place.script, sha256: "0".repeat(64) }] });
  if (ranks > 1) emit("layout", { rank, worldSize: ranks, sharded: false });
  emit("model", { model: "Model", layers: MODEL });
  const path = "/jobs/latest.pt";
  if (first > 0) emit("restore", { source: "file", step: first, path, loadedAt: time });
  for (let step = first; step < last; step++) {
    time += STEP_SECONDS;
    const count = step - first + 1;
    if (step % strideAfter(written.step) === 0) {
      written.step += BYTES.step;
      if (!thinned || stays("step", step) || step === savedAt)
        emit("step", { step, ...metricsOf(step) });
      lastKept = step;
    } else if (last - step <= 2 * RECENT_STEPS) {
      leftOut = [...leftOut.slice(1 - RECENT_STEPS), { time, step, ...metricsOf(step) }];
    }
    if (count > 8 && step % Math.max(8, strideAfter(written.pace)) === 0) {
      written.pace += BYTES.pace;
      if (stays("pace", step)) emit("pace", { step, steps: 8, ...PACE });
    }
    if (ranks > 1 && (count & (count - 1)) === 0) emit("verification", { step, ...VERIFIED });
    if (time >= layersDue) {
      written.layers += BYTES.layers;
      if (stays("layers", step)) emit("layers", { step, model: "Model" }, MEASURES);
      layersDue = time + LAYERS_SECONDS * strideAfter(written.layers);
    }
    if (rank === 0 && step + 1 === savedAt)
      emit("checkpoint", { action: "save", path, step: savedAt });
  }
  if (ending === "killed") {
    const pulse = { time, step: last, phase: "forward", since: time };
    const lines = [pulse, ...leftOut.map((fields) => ({ type: "step", seq, ...fields }))];
    const slots = lines.map((it) => `${JSON.stringify(it).padEnd(255)}\n`);
    writeFileSync(join(folder, `${id}.pulse`), slots.join(""));
  } else {
    time += 1;
    const error = ending ? "RuntimeError: Connection closed by peer" : undefined;
    const overtaken = leftOut.filter(({ step }) => step < lastKept);
    if (error && overtaken.length > 0) emit("backfill", { steps: overtaken });
    for (const fields of leftOut.slice(overtaken.length)) emit("step", fields);
    if (error) emit("failure", { kind: "peer", error, step: last, phase: "backward" });
    emit("end", { steps: last, exitCode: error ? 1 : 0, error });
  }
  writeSync(file, text);
  closeSync(file);
}

/**
 * Whether a metric stays: a first step, the latest of its type, or of a whole allowance written since the
 * record was last thinned, or of the older ones that fill their share of another.
 * @param {number} first @param {number} last @param {number} stride @param {number} allowance
 */
function thinning(first, last, stride, allowance) {
  const apart = {
    step: stride,
    pace: Math.max(8, stride),
    layers: Math.ceil((LAYERS_SECONDS * stride) / STEP_SECONDS),
  };
  const types = /** @type {(keyof typeof SHARES)[]} */ (Object.keys(SHARES));
  const bytesPerStep = types.reduce((sum, type) => sum + BYTES[type] / apart[type], 0);
  const thinnedAt = last - allowance / bytesPerStep;
  const credit = { step: 0, pace: 0, layers: 0 };
  /** @param {keyof typeof SHARES} type @param {number} step */
  return (type, step) => {
    const isFirst = type === "step" && step < first + RECENT_STEPS;
    if (isFirst || step >= Math.min(thinnedAt, last - apart[type])) return true;
    credit[type] += (SHARES[type] * allowance * apart[type]) / (thinnedAt - first);
    if (credit[type] < BYTES[type]) return false;
    credit[type] -= BYTES[type];
    return true;
  };
}

/** With as many digits as real ones. @param {number} step */
function metricsOf(step) {
  const loss = Math.fround(2 + 8 / Math.sqrt(1 + step / 50) + 0.1 * Math.sin(step * 12.9898));
  const lossScale = 2 ** (15 + (Math.floor(step / 2000) % 2));
  if (step % 4000 === 3999) return { loss, gradNorm: "Infinity", lossScale, skipped: true };
  return { loss, gradNorm: 1 + Math.sin(step) / 3, lossScale };
}

const PACE = {
  optimizer: 0.0312,
  between: 0.0104,
  forward: 0.1523,
  backward: 0.3061,
  exchange: 0.0412,
};
const VERIFIED = {
  after: "routine",
  against: "replicas",
  outcome: "same",
  message: "All 100 tensors were the same on every rank, before this step.",
  tensors: 100,
};
const PLACE = { file: "/jobs/model.py", line: 32 };

const MODEL = Array.from({ length: LAYERS }, (_, index) => ({
  module: index ? `blocks.${index}` : "",
  class: "Linear",
  parameterCount: 4096 * 4096,
  ...PLACE,
}));

/** @param {string} [name] */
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

/** The last field of a `layers` event, as text, since it is most of what is written. */
const MEASURES = `,"layers":${JSON.stringify(
  MODEL.map(({ module }) => ({
    module,
    ...PLACE,
    compute: "float16",
    inputs: [tensor("input")],
    outputs: [tensor("output")],
    outputGradient: tensor(),
    parameters: ["weight", "bias"].map((name) => ({
      ...tensor(name),
      gradient: tensor(),
      state: [tensor("exp_avg"), tensor("exp_avg_sq")],
    })),
  })),
)}`;

const BYTES = { step: 140, pace: 155, layers: MEASURES.length };
const LAYERS_SECONDS = Math.max(1, BYTES.layers / LAYER_BYTES_PER_SECOND);
