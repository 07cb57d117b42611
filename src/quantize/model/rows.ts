// One row of "Check All Layers", from a stored weight or from a live layer.
import { Failure } from "../../failure";
import type { Kernels } from "../../numeric/kernels";
import type { Progress } from "../../numeric/tensor";
import { formatShare, shortDtype } from "../../protocol/format";
import type { Effect } from "../../protocol/fp8-wire";
import { checkTensor, type TensorCheck } from "../check";
import { adviseOn, worstResults } from "../layer/advice";
import type { LayerRanking } from "../layer/rank";
import type { Recipe } from "../recipe";
import { describeNonFinite, formatError } from "../verdict";
import type { StoredLayer } from "./stored-layers";

export interface LayerRow {
  /** The tensor's name in a file, or the module's in a run. */
  name: string;
  /** The layer's name in its model, without wrappers. */
  module: string;
  /** The model's name, in a run that has several. */
  model?: string;
  /** Whether it is an nn.Linear. A file does not say. */
  isLinear?: boolean;
  shape: readonly number[];
  /** "unknown" if it could not be judged. */
  decision: "convert" | "keep" | "unknown";
  /** Why it is kept, could not be judged, or needs care. */
  reason?: string;
  /** For a live layer that can be converted, its recipe. */
  recipe?: string;
  /** The low-precision recipe that a live layer already runs. */
  runs?: string;
  /** What converting only this layer does to a live model. */
  effect?: Effect;
  /** Best first. */
  results: {
    recipe: string;
    label: string;
    sqnrDb: number;
    underflow?: number;
    saturation?: number;
  }[];
}

export const WEIGHT_RECIPES = [
  "tensorwise:float8_e4m3fn",
  "rowwise:float8_e4m3fn",
  "blockwise:float8_e4m3fn:128x128",
  "mx:float8_e4m3fn:rceil",
  "nvfp4",
];

/** A bell curve gets 2.7% of error from e4m3, and next to no underflow. */
export const WEIGHT_LIMITS = { sqnrDb: -20 * Math.log10(0.04), underflow: 0.05 };

export function rowOfWeight(
  kernels: Kernels,
  { tensor, module, objection }: StoredLayer,
  recipes: readonly Recipe[],
  progress: Progress,
): LayerRow {
  const { name, shape, dtype } = tensor;
  const row = { name, module, shape, results: [] };
  if (dtype.bits <= 8)
    return {
      ...row,
      decision: "unknown",
      reason: `It is stored as ${shortDtype(dtype.name)} already.`,
    };
  try {
    const check = checkTensor(kernels, tensor, recipes, progress);
    const results = check.results.map(({ recipe, label, sqnrDb, underflow, saturation }) => ({
      recipe,
      label,
      sqnrDb,
      underflow,
      saturation,
    }));
    const nonFinite = describeNonFinite(check.statistics);
    if (nonFinite) return { ...row, results, decision: "keep", reason: `It holds ${nonFinite}.` };
    const reason = objection?.decision === "keep" ? objection.reason : reasonToKeep(check);
    if (objection && !reason) return { ...row, results, ...objection };
    return { ...row, results, decision: reason ? "keep" : "convert", reason };
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    return {
      ...row,
      decision: error.code === "no-finite-values" ? "keep" : "unknown",
      reason: error.message,
    };
  }
}

function reasonToKeep({ shape, results }: TensorCheck): string | undefined {
  if (shape.slice(-2).some((size) => size % 16 !== 0))
    return "The fp8 kernels need widths that are multiples of 16.";
  const judged = results.find(({ recipe }) => recipe === "rowwise:float8_e4m3fn") ?? results[0];
  if (!judged) return undefined;
  // Four bits are not held to the limits of eight.
  if (judged.format.bits < 8) return undefined;
  if (judged.sqnrDb < WEIGHT_LIMITS.sqnrDb)
    return `${judged.label} leaves ${formatError(judged)} error, and the limit is ${formatError(WEIGHT_LIMITS)}.`;
  if (judged.underflow < WEIGHT_LIMITS.underflow) return undefined;
  return `${judged.label} flushes ${formatShare(judged.underflow)} of its non-zero values to zero, and the limit is ${formatShare(WEIGHT_LIMITS.underflow)}.`;
}

export function rowOfLayer(layer: LayerRanking, only?: string): LayerRow {
  const { severity, recipe, sentence, reason } = adviseOn(layer, only);
  const [first] = layer.maps;
  const experts = first?.tokensPerExpert ? [first.tokensPerExpert.length] : [];
  const results = worstResults(layer.maps)
    .filter((result) => result.recipe !== "bf16")
    .map(({ recipe, label, sqnrDb }) => ({ recipe, label, sqnrDb }));
  const reasons = {
    ok: undefined,
    warning: sentence,
    error: reason ?? sentence,
    info: first?.notes.at(-1) ?? "It made no matrix multiplication on this step.",
  };
  return {
    name: layer.module || layer.class,
    module: layer.module,
    isLinear: layer.isLinear,
    runs: layer.recipe,
    shape: first ? [...experts, first.outputs, first.inputs] : [],
    decision: recipe ? "convert" : severity === "error" ? "keep" : "unknown",
    reason: reasons[severity],
    recipe,
    results: results.sort((a, b) => b.sqnrDb - a.sqnrDb || 0),
  };
}
