// `ulpscope check RUN`: which layers of a running trainer can go to fp8.
import { setTimeout as delay } from "node:timers/promises";
import { Failure } from "../failure";
import { RunFolder } from "../node/run/folder";
import { hasLiveTensors, linearLayersOf } from "../node/run/live-layers";
import { runProgress, runTitle } from "../node/run/title";
import { checkCapture, liveLocation } from "../node/tensors/check-threads";
import { checkLiveModel, withLayerEffects } from "../node/tensors/live-effects";
import type { LiveTensors, LiveTrainer } from "../node/tensors/live-layers";
import { FP8_RECIPES } from "../protocol/fp8-wire";
import { DEFAULT_QUESTION, type Fp8Question } from "../quantize/effect";
import { adviseOn } from "../quantize/layer/advice";
import { LayerTree } from "../run/layers";
import type { ProcessState } from "../run/process";
import { currentRanks, isRunning } from "../run/run";
import { printLayer, printModelAs } from "./check-output";
import { printJson } from "./output";
import { withProgressBar } from "./progress";

const POLL_MS = 250;

export interface RunFlags {
  recipe?: string[];
  budget?: number;
  layer?: string;
  rank?: number;
  json?: boolean;
  markdown?: boolean;
}

/** The run at `path`, or undefined if that holds no record. */
export function runAt(path: string): Promise<RunFolder | undefined> {
  return RunFolder.read(path).catch(() => undefined);
}

export function isLive(run: RunFolder): boolean {
  return currentRanks(run.processes).some((process) => hasLiveTensors({ run, process }));
}

export function runIsOver(run: RunFolder): Failure {
  return new Failure(
    "not-training",
    `A check of a run needs its trainer, and ${runTitle(run)} is over (${runProgress(run)}). Check it while it trains, or give a checkpoint to check the weights alone.`,
  );
}

export async function checkRun(run: RunFolder, flags: RunFlags): Promise<void> {
  const question = questionOf(flags);
  const process = await trainerOf(run, flags.rank);
  const layers = linearLayersOf({ run, process }, new LayerTree(process).all());
  if (flags.layer !== undefined) return checkLayer(layers, flags.layer, question.budget, flags);
  const checked = await withProgressBar("Checking", (onProgress) =>
    checkLiveModel(layers, question, { onProgress, ranksOthers: false }),
  );
  printModelAs(flags, runTitle(run), { basis: "products", ...checked });
}

function questionOf({ recipe: names, budget = DEFAULT_QUESTION.budget }: RunFlags): Fp8Question {
  const [name = DEFAULT_QUESTION.recipe, ...others] = names ?? [];
  const recipe = FP8_RECIPES.find((it) => it === name);
  if (recipe && others.length === 0) return { recipe, budget };
  throw new Failure("usage", `A run is checked with one --recipe of ${FP8_RECIPES.join(", ")}.`);
}

/** Waits for a trainer that has only just started to get past its first step. */
async function trainerOf(run: RunFolder, rank: number | undefined): Promise<ProcessState> {
  for (; ; await delay(POLL_MS), await run.refresh()) {
    const process = currentRanks(run.processes).find((it) => (rank ?? it.rank) === it.rank);
    if (!process) throw new Failure("not-found", `${runTitle(run)} has no rank ${rank}.`);
    if (!hasLiveTensors({ run, process })) throw runIsOver(run);
    if (process.stop?.reason === "entry") {
      const message = `${runTitle(run)} is waiting for an editor. Attach one, or start it without --wait.`;
      throw new Failure("not-training", message);
    }
    const hasStepped = process.measures.size > 0 || process.metrics.table.length > 1;
    if (hasStepped || process.stop || !isRunning(run.statusOf(process))) return process;
  }
}

async function checkLayer(layers: LiveTensors[], title: string, budget: number, flags: RunFlags) {
  const found = layers.find((it) => it.title === title);
  if (!found) {
    const message = `The run has no linear or MoE layer "${title}". Without --layer, all are listed.`;
    throw new Failure("unknown-layer", message);
  }
  const location = liveLocation(await found.load(new AbortController().signal));
  const { layer: ranking, note } = await withProgressBar("Checking", (onProgress) =>
    checkCapture({ location }, { onProgress }),
  );
  if (!ranking?.maps.length) {
    throw new Failure(
      "no-products",
      note ?? `${title} made no matrix multiplication on this step.`,
    );
  }
  const layer = await withLayerEffects(ranking, found.trainer as LiveTrainer, budget);
  if (flags.json) printJson({ ...layer, advice: adviseOn(layer) });
  else printLayer(layer);
}
