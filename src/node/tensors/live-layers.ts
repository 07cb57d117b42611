// Check All Layers on a running trainer.
import { setMaxListeners } from "node:events";
import { Failure } from "../../failure";
import { elementCount } from "../../numeric/tensor";
import { type LayerRow, rowOfLayer } from "../../quantize/model/rows";
import type { ProbeClient } from "../run/client";
import { liveLocation } from "./check-threads";
import { type JobOptions, runJob } from "./run-job";

type Shaped = readonly { shape: readonly number[] }[];

/** The way to a layer's trainer, for questions about the whole model. */
export interface LiveTrainer {
  name: { model: string; module: string };
  connect(): Promise<ProbeClient>;
}

export interface LiveTensors {
  title: string;
  /** The model's name, in a run that has several. */
  model?: string;
  /** As last audited. Without them, the layer is taken to be large. */
  measures?: { parameters: Shaped; inputs: Shaped; outputs: Shaped };
  /** Absent for tensors that are no layer's. */
  trainer?: LiveTrainer;
  /** Resolves to safetensors bytes. May wait for the trainer's next step. */
  load(signal: AbortSignal, operandsOnly?: boolean): Promise<Uint8Array>;
}

/**
 * The values that one step may copy, as a share of the weights. Training holds several times its
 * weights, so this is a few percent of its memory.
 */
const SHARE_OF_WEIGHTS = 0.15;
const [LEAST_VALUES, MOST_VALUES] = [2 ** 21, 2 ** 25];
/** Each takes a connection. */
const MOST_IN_BATCH = 48;
const THREADS = 2;

/** Rows come through `onParts`, and are named by the layers' titles. Each is judged by `recipe`. */
export async function checkLiveLayers(
  layers: readonly LiveTensors[],
  options: JobOptions<LayerRow>,
  { recipe, ranksOthers = true }: { recipe?: string; ranksOthers?: boolean } = {},
): Promise<void> {
  const { dist } = options;
  const stop = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, stop.signal]) : stop.signal;
  setMaxListeners(2 * MOST_IN_BATCH, signal); // Each layer of a batch waits on it.
  let done = 0;
  try {
    for (const batch of batchesOf(layers)) {
      const waiting = batch.map(({ title, model, load }) => ({
        title,
        model,
        bytes: load(signal, true),
      }));
      // A load that fails is reported when its turn comes.
      for (const { bytes } of waiting) bytes.catch(() => {});
      const work = async () => {
        for (let next = waiting.shift(); next; next = waiting.shift()) {
          const location = liveLocation(await next.bytes);
          const ranking = await runJob(
            "rankLayer",
            { location, only: ranksOthers ? undefined : recipe },
            { signal, dist },
          );
          if (!ranking) throw probeTooOld();
          options.onParts?.([
            { ...rowOfLayer(ranking, recipe), name: next.title, model: next.model },
          ]);
          options.onProgress?.(++done / layers.length);
        }
      };
      await Promise.all(Array.from({ length: THREADS }, work));
    }
  } finally {
    stop.abort();
  }
}

/** A batch is asked for together, and so costs the trainer one step, or one replay at a stop. */
export function batchesOf(layers: readonly LiveTensors[]): LiveTensors[][] {
  const batches: LiveTensors[][] = [];
  const weights = valuesIn(layers.flatMap(({ measures }) => measures?.parameters ?? []));
  const room = Math.min(Math.max(SHARE_OF_WEIGHTS * weights, LEAST_VALUES), MOST_VALUES);
  let values = 0;
  for (const layer of layers) {
    // However large the layers, each thread gets one.
    const size = Math.min(operandValues(layer), room / THREADS);
    const open = batches.at(-1);
    if (open && open.length < MOST_IN_BATCH && values + size <= room) {
      open.push(layer);
      values += size;
    } else {
      batches.push([layer]);
      values = size;
    }
  }
  return batches;
}

/** The operands are the weight, the input and the output's gradient. */
function operandValues({ measures }: LiveTensors): number {
  if (!measures?.parameters.length) return Infinity;
  const { parameters, inputs, outputs } = measures;
  return valuesIn([...parameters, ...inputs, ...outputs]);
}

function valuesIn(tensors: Shaped): number {
  return tensors.reduce((sum, { shape }) => sum + elementCount(shape), 0);
}

function probeTooOld(): Failure {
  return new Failure(
    "probe-too-old",
    "This trainer's probe does not describe its layers' matrix multiplications. Upgrade the ulpscope package there.",
  );
}
