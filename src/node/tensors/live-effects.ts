// Asks a running trainer what fp8 does to its model, and joins that with the layers' own errors.
import { asFailure } from "../../failure";
import { FP8_RECIPES, type LayerEffect } from "../../protocol/fp8-wire";
import type { Params, Result } from "../../protocol/wire";
import type { Fp8Question } from "../../quantize/effect";
import { nextRecipeToTry } from "../../quantize/layer/advice";
import type { LayerRanking } from "../../quantize/layer/rank";
import { inOrderOfWorth, type ModelEffects, withinBudget } from "../../quantize/model/budget";
import type { LayerRow } from "../../quantize/model/rows";
import { checkLiveLayers, type LiveTensors, type LiveTrainer } from "./live-layers";
import type { JobOptions } from "./run-job";

type Fp8Method = "fp8Effects" | "fp8Choice";

interface Options {
  signal?: AbortSignal;
  onProgress?(fraction: number): void;
}

/** Rows come through `onParts` as their multiplications are checked, and again in the result. */
export async function checkLiveModel(
  layers: readonly LiveTensors[],
  question: Fp8Question,
  options: JobOptions<LayerRow> & { ranksOthers?: boolean },
): Promise<{ rows: LayerRow[]; effects: ModelEffects }> {
  const stop = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, stop.signal]) : stop.signal;
  const done = { products: 0, alone: 0, choice: 0 };
  const progressOf = (part: keyof typeof done) => (fraction: number) => {
    done[part] = fraction;
    options.onProgress?.(0.3 * done.products + 0.6 * done.alone + 0.1 * done.choice);
  };
  const trainer = layers[0]?.trainer as LiveTrainer;
  const rows: LayerRow[] = [];
  const onParts = (found: LayerRow[]) => {
    rows.push(...found);
    options.onParts?.(found);
  };

  const measuring = eachAlone(trainer, question, { signal, onProgress: progressOf("alone") });
  measuring.catch(() => {}); // It is reported once the rows are there.
  try {
    const own = { ...options, signal, onParts, onProgress: progressOf("products") };
    await checkLiveLayers(layers, own, {
      recipe: question.recipe,
      ranksOthers: options.ranksOthers,
    });
    try {
      const rest = { signal, onProgress: progressOf("choice") };
      return await choose(layers, rows, await measuring, question, rest);
    } catch (error) {
      signal.throwIfAborted();
      return { rows, effects: { ...question, failure: asFailure(error).message } };
    }
  } finally {
    stop.abort();
  }
}

/** Measures the advised recipe, and then each more careful one until one fits the budget. */
export async function withLayerEffects(
  layer: LayerRanking,
  trainer: LiveTrainer,
  budget: number,
  signal?: AbortSignal,
): Promise<LayerRanking> {
  const effects: NonNullable<LayerRanking["effects"]> = { budget, byRecipe: {} };
  const measured = { ...layer, effects };
  try {
    for (let next = nextRecipeToTry(measured); next; next = nextRecipeToTry(measured)) {
      const recipe = FP8_RECIPES.find((it) => it === next) ?? "rowwise";
      const params = { recipe, from: 0, only: trainer.name };
      const { step, layers } = await ask(trainer, "fp8Effects", params, { signal });
      const [found] = layers;
      if (!found) {
        effects.failure = `No gradient passed through it on step ${step}.`;
        break;
      }
      const { gradientError, lossChange } = found;
      effects.byRecipe[next] = { step, gradientError, lossChange };
    }
  } catch (error) {
    signal?.throwIfAborted();
    effects.failure = asFailure(error).message;
  }
  return measured;
}

/** The trainer spends a limited time on one step, so a large model takes several requests. */
async function eachAlone(trainer: LiveTrainer, { recipe }: Fp8Question, options: Options) {
  const answers: Result<"fp8Effects">[] = [];
  let [before, latest] = [0, 0];
  const onProgress = (fraction: number) => {
    latest = before + (1 - before) * fraction;
    options.onProgress?.(latest);
  };
  for (let from: number | undefined = 0; from !== undefined; from = answers.at(-1)?.next) {
    answers.push(await ask(trainer, "fp8Effects", { recipe, from }, { ...options, onProgress }));
    before = latest;
  }
  onProgress(1);
  return answers;
}

async function choose(
  layers: readonly LiveTensors[],
  rows: LayerRow[],
  answers: Result<"fp8Effects">[],
  question: Fp8Question,
  options: Options,
): Promise<{ rows: LayerRow[]; effects: ModelEffects }> {
  const keyOf = (name?: LiveTrainer["name"]) => JSON.stringify([name?.model, name?.module]);
  const measured = answers.flatMap((it) => it.layers);
  const byName = new Map(measured.map((it) => [keyOf(it), it]));
  const byTitle = new Map(layers.map((it) => [it.title, byName.get(keyOf(it.trainer?.name))]));
  const convertible = rows.filter(({ decision }) => decision === "convert");
  const candidates = convertible.flatMap(({ name }) => byTitle.get(name) ?? []);
  const order = inOrderOfWorth(candidates, question.budget);

  const params = {
    ...question,
    order: order.map(({ index }) => index),
    // Short, since the size of a request is limited.
    errors: order.map(({ gradientError }) => Number(gradientError.toPrecision(3))),
  };
  const trainer = layers[0]?.trainer as LiveTrainer;
  const choice = order.length > 0 ? await ask(trainer, "fp8Choice", params, options) : undefined;
  const fitting = choice?.tried.filter((it) => it.gradientError <= question.budget);
  const best = fitting?.sort((a, b) => b.count - a.count)[0];
  const chosen = new Set(order.slice(0, best?.count ?? 0));

  const last = answers.at(-1) as Result<"fp8Effects">;
  const replays = [...answers, ...(choice ? [choice] : [])];
  const work = (list: LayerEffect[]) => list.reduce((sum, it) => sum + it.multiplications, 0);
  return {
    rows: rows.map((row) => {
      const effect = byTitle.get(row.name);
      return withinBudget(row, effect, effect !== undefined && chosen.has(effect), question.budget);
    }),
    effects: {
      ...question,
      all: last.all && { ...last.all, step: last.step, loss: last.loss, layers: measured.length },
      chosen: choice &&
        best && {
          gradientError: best.gradientError,
          lossChange: best.lossChange,
          step: choice.step,
          loss: choice.loss,
          layers: best.count,
          multiplicationShare: work([...chosen]) / work(measured),
        },
      seconds: replays.reduce((sum, it) => sum + it.seconds, 0),
      exceededPeak: replays.some((it) => it.exceededPeak),
    },
  };
}

/** Closing the connection is what tells the trainer to stop. */
async function ask<M extends Fp8Method>(
  trainer: LiveTrainer,
  method: M,
  params: Params<M>,
  { signal, onProgress }: Options,
): Promise<Result<M>> {
  const client = await trainer.connect();
  client.onProgress = onProgress;
  try {
    return await client.request(method, params, signal);
  } finally {
    client.close();
  }
}
