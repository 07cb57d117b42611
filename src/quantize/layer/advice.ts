// A layer's ranking as a decision in words, with the code that carries it out.
import { FP8_RECIPES } from "../../protocol/fp8-wire";
import { describeEffect, formatGradientError } from "../effect";
import { conversionCode, exclusionCode } from "../offered-code";
import { formatError, grouped, type Remark } from "../verdict";
import {
  describeRecordedRecipe,
  labelOfPlan,
  PRODUCT_LABELS,
  PRODUCTS,
  planRecordedAs,
} from "./plans";
import type { LayerRanking, MapRanking, PlanResult } from "./rank";

/**
 * Rules of thumb. On bell-shaped operands e4m3 puts 3.7% into a product, and 5.9% with an e5m2
 * gradient; far more than that means outliers, underflow or sums that cancel.
 */
export const USUAL_DB = -20 * Math.log10(0.07);
export const TOLERABLE_DB = -20 * Math.log10(0.1);
const [USUAL, LIMIT] = [USUAL_DB, TOLERABLE_DB].map((sqnrDb) => formatError({ sqnrDb }));

/** How to read a ranking beside its advice. */
export const RANKING_KEY = `A tick means at most the usual ${USUAL} error, and shapes that the kernels accept. Over the limit of ${LIMIT}, a layer should stay in high precision. Both are rules of thumb. The advice weighs speed too, and is among torchao's float8 recipes, so it is seldom the first row.`;

/** torchao's float8 recipes, fastest first. */
const CHOICES = [...FP8_RECIPES, "moe"];

export interface Advice {
  severity: "ok" | "warning" | "error" | "info";
  /** The recipe to use. Absent if the layer should stay as it is, or could not be judged. */
  recipe?: string;
  sentence: string;
  /** The sentence without the decision, for a table that gives that in a column of its own. */
  reason?: string;
  /** Python. */
  configuration?: string;
}

const isBlocked = ({ obstacles }: PlanResult) => obstacles.some(({ blocks }) => blocks);

/** Each recipe's result on the map where it does worst, since one recipe serves the whole layer. */
export function worstResults(maps: readonly MapRanking[]): PlanResult[] {
  const all = maps.flatMap(({ results }) => results);
  return [...new Set(all.map(({ recipe }) => recipe))].map((recipe) => {
    const own = all.filter((result) => result.recipe === recipe);
    const worst = own.reduce((a, b) => (b.sqnrDb < a.sqnrDb ? b : a));
    return { ...worst, obstacles: own.flatMap(({ obstacles }) => obstacles) };
  });
}

function float8Choices(maps: readonly MapRanking[]): PlanResult[] {
  const results = worstResults(maps);
  return CHOICES.flatMap((name) => results.filter(({ recipe }) => recipe === name));
}

/** With `only`, that recipe is judged, and no other is offered. Experts have just one. */
export function adviseOn(layer: LayerRanking, only?: string): Advice {
  const { effects } = layer;
  const all = float8Choices(layer.maps).filter(
    ({ recipe }) => !only || recipe === only || recipe === "moe",
  );
  const own = adviseOnProducts(layer, all, only !== undefined);
  if (!effects || own.severity === "info") return own;

  const { budget, byRecipe, isPending, failure } = effects;
  const isOver = (recipe: string) => (byRecipe[recipe]?.gradientError ?? 0) > budget;
  const left = all.filter(({ recipe }) => !isOver(recipe));
  const advice = own.recipe && isOver(own.recipe) ? adviseOnProducts(layer, left, true) : own;
  const limit = `the budget of ${formatGradientError(budget)}`;
  const measured = Object.entries(byRecipe).map(
    ([recipe, effect]) =>
      `With only this layer in ${labelOfPlan(recipe)}, ${describeEffect(effect).replace("the", "the model's")} (step ${effect.step}), which is ${isOver(recipe) ? "over" : "within"} ${limit}.`,
  );
  const notes = [
    ...measured,
    ...(isPending ? ["Its effect on the model's loss and gradients is being measured…"] : []),
    ...(failure ? [`Its effect on the model was not measured. ${failure}`] : []),
  ].join(" ");
  if (own.recipe && !advice.recipe) {
    const sentence = `${describeRunning(layer)}Keep this layer in high precision. ${notes}`;
    return { severity: "error", sentence, configuration: exclusion(layer) };
  }
  const isUnsure = advice.severity === "ok" && (isPending || failure);
  const severity = isUnsure ? "info" : advice.severity;
  return { ...advice, severity, sentence: `${advice.sentence} ${notes}`.trimEnd() };
}

/** The recipe whose effect on the model the advice still lacks. A layer to keep gets one figure. */
export function nextRecipeToTry(layer: LayerRanking): string | undefined {
  const tried = Object.keys(layer.effects?.byRecipe ?? {});
  const { recipe } = adviseOn(layer);
  if (recipe) return tried.includes(recipe) ? undefined : recipe;
  const names = float8Choices(layer.maps).map((it) => it.recipe);
  const preferred = [planRecordedAs(layer.recipe)?.name, "rowwise", "moe"];
  return tried.length > 0 ? undefined : preferred.find((it) => it && names.includes(it));
}

function describeRunning(layer: LayerRanking): string {
  if (!layer.recipe) return "";
  const running = planRecordedAs(layer.recipe)?.name;
  const current = worstResults(layer.maps).find(({ recipe }) => recipe === running);
  return `It already runs ${describeRecordedRecipe(layer.recipe)}${current ? `, with ${harmOf(current)}` : ""}. `;
}

/** `isNarrowed` says that some recipes were left out of `choices`. */
function adviseOnProducts(layer: LayerRanking, choices: PlanResult[], isNarrowed: boolean): Advice {
  const best = choices.toSorted((a, b) => b.sqnrDb - a.sqnrDb || 0)[0];
  if (!best)
    return {
      severity: "info",
      sentence: "No matrix multiplication of this layer could be measured on this step.",
    };
  const running = planRecordedAs(layer.recipe)?.name;
  const already = describeRunning(layer);

  const blocker = best.obstacles.find(({ blocks }) => blocks);
  if (blocker) {
    return {
      severity: "error",
      sentence: `${already}Keep this layer in high precision. ${blocker.message}`,
      reason: already + blocker.message,
      configuration: exclusion(layer),
    };
  }
  const pick =
    choices.find(({ sqnrDb }) => sqnrDb >= USUAL_DB) ??
    (best.sqnrDb >= TOLERABLE_DB ? best : undefined);
  if (!pick) {
    const rescue = worstResults(layer.maps).find(
      (it) => /^(mxfp8|blockwise)/.test(it.recipe) && it.sqnrDb >= TOLERABLE_DB && !isBlocked(it),
    );
    const other = rescue
      ? ` On hardware that has it, ${rescue.label} would do, with ${harmOf(rescue)}.`
      : "";
    const harm = `${best.label} leaves ${harmOf(best)}, and the limit is ${LIMIT}.`;
    return {
      severity: "error",
      sentence: `${already}Keep this layer in high precision: ${isNarrowed ? "" : "even "}${harm}${other}`,
      reason: isNarrowed ? already + harm : undefined,
      configuration: exclusion(layer),
    };
  }

  const [fastest] = choices;
  const isPartial = layer.maps.some(
    ({ results }) => Object.keys(results[0]?.products ?? {}).length < PRODUCTS.length,
  );
  const sentences = [
    pick.recipe !== running && `This layer can go to ${pick.label}, with ${harmOf(pick)}.`,
    pick.sqnrDb >= USUAL_DB
      ? `That is ${isNarrowed ? "" : "the fastest float8 recipe "}within the usual ${USUAL} error.`
      : `That is over the usual ${USUAL} but within the limit of ${LIMIT}, so watch the loss.`,
    fastest &&
      fastest !== pick &&
      fastest.recipe !== running &&
      `The faster ${fastest.label} leaves ${harmOf(fastest)}.`,
    isPartial && "Not all three matrix multiplications were measured.",
    pick.obstacles[0]?.message,
  ];
  return {
    severity: pick.sqnrDb < USUAL_DB || pick.obstacles.length > 0 || isPartial ? "warning" : "ok",
    recipe: pick.recipe,
    sentence: already + sentences.filter(Boolean).join(" "),
    configuration: conversion(layer, pick.recipe),
  };
}

/** The kernels' rules that a map breaks, and what else to know of each recipe's figures. */
export function remarksOnPlans({ results }: MapRanking): Remark[] {
  return grouped(results, ({ obstacles, caveat }) => [
    ...obstacles.map(({ message }) => message),
    ...(caveat ? [caveat] : []),
  ]);
}

function harmOf(result: PlanResult): string {
  const worst = PRODUCTS.find((product) => result.products[product] === result.sqnrDb) ?? "output";
  return result.sqnrDb === Infinity
    ? "no error"
    : `${formatError(result)} error in its ${PRODUCT_LABELS[worst]}`;
}

const hasExperts = ({ maps }: LayerRanking) => maps.some(({ tokensPerExpert }) => tokensPerExpert);

const exclusion = (layer: LayerRanking) => exclusionCode(layer.module, hasExperts(layer));

function conversion({ module, isLinear }: LayerRanking, recipe: string): string {
  return conversionCode([{ recipe, layers: [module], mayNeedSwap: !isLinear }]);
}
