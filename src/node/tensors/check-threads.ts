// Checks that are spread over several worker threads.
import { statSync } from "node:fs";
import { availableParallelism } from "node:os";
import type { Share } from "../../numeric/scan";
import type { CheckedTensors } from "../../protocol/check-page";
import { recipesNamed } from "../../quantize/catalog";
import { finishCheck, type TensorCheck } from "../../quantize/check";
import type { LayerRow } from "../../quantize/model/rows";
import type { RecipeOptions } from "../../quantize/recipe";
import type { Location } from "./location";
import { type JobOptions, runJob } from "./run-job";

type Options<Part = never> = JobOptions<Part>;

/** Each thread takes about 25 MB, and beyond four the reads set the pace. */
const MOST_THREADS = 4;
/** A thread takes as long to start as this many bytes take to check. */
const BYTES_PER_THREAD = 8 * 2 ** 20;

export async function checkInThreads(
  input: {
    location: Location;
    tensor: string;
    recipes: readonly string[];
    options?: RecipeOptions;
  },
  options: Options = {},
): Promise<TensorCheck> {
  const recipes = recipesNamed(input.recipes, input.options);
  const jobs = sharesOf(input.location).map(
    (share) => (own: Options) => runJob("checkShare", { ...input, share }, own),
  );
  return finishCheck(await together(jobs, options), recipes);
}

/** Rows come through `onParts` as they are found, in no set order. */
export async function checkWeights(
  input: { location: Location; recipes?: readonly string[]; options?: RecipeOptions },
  options: Options<LayerRow>,
): Promise<void> {
  const jobs = sharesOf(input.location).map(
    (share) => (own: Options<LayerRow>) => runJob("checkWeights", { ...input, share }, own),
  );
  await together(jobs, options);
}

export function liveLocation(bytes: Uint8Array): Location {
  // In shared memory, every worker reads the same bytes and none needs a copy.
  const shared = new Uint8Array(new SharedArrayBuffer(bytes.length));
  shared.set(bytes);
  return { name: "The layer's capture", bytes: shared };
}

/** A live layer's tensors and its products, side by side. */
export async function checkCapture(
  input: { location: Location; tensor?: string; recipes?: readonly string[] },
  options: Options = {},
): Promise<CheckedTensors> {
  const checked: CheckedTensors = { tensors: [] };
  const tensors = async (own: Options) => {
    const { metadata, reports } = await runJob("report", input, own);
    checked.step = metadata.get("step");
    checked.note = metadata.get("note");
    checked.tensors = reports.map((it) => ({ ...it, note: metadata.get(`note:${it.name}`) }));
  };
  const products = async (own: Options) => {
    checked.layer = await runJob("rankLayer", input, own);
  };
  await together([tensors, products], options);
  return checked;
}

function sharesOf(location: Location): Share[] {
  const of = Math.max(
    1,
    Math.min(MOST_THREADS, availableParallelism(), Math.floor(sizeOf(location) / BYTES_PER_THREAD)),
  );
  return Array.from({ length: of }, (_, index) => ({ index, of }));
}

function sizeOf(location: Location): number {
  if (!("path" in location)) return 0;
  try {
    const stats = statSync(location.path);
    // A folder or an index stands for shards, which are large as a rule.
    return stats.isDirectory() || location.path.endsWith(".json") ? Infinity : stats.size;
  } catch {
    // The job will say what is wrong with the path.
    return 0;
  }
}

/** Reports the jobs' mean progress, and stops them all when one fails. */
async function together<Result, Part>(
  jobs: ((options: Options<Part>) => Promise<Result>)[],
  options: Options<Part>,
): Promise<Result[]> {
  const stop = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, stop.signal]) : stop.signal;
  const fractions = jobs.map(() => 0);
  try {
    return await Promise.all(
      jobs.map((job, index) =>
        job({
          ...options,
          signal,
          onProgress(fraction) {
            fractions[index] = fraction;
            options.onProgress?.(fractions.reduce((sum, it) => sum + it) / jobs.length);
          },
        }),
      ),
    );
  } finally {
    stop.abort();
  }
}
