import { Failure } from "../failure";
import type { FloatFormat } from "../numeric/formats";
import type { Damage, Kernels } from "../numeric/kernels";
import { type Statistics, toStatistics } from "../numeric/statistics";
import { type Progress, stage, type Tensor } from "../numeric/tensor";
import { counted } from "../protocol/format";
import { type Recipe, scalerFor } from "./recipe";
import { survey } from "./survey";

/** What one recipe does to the finite values of one tensor. */
export interface RecipeResult {
  recipe: string;
  label: string;
  format: FloatFormat;
  /** Infinity if nothing changes; -Infinity if a finite value turns into Inf or NaN. */
  sqnrDb: number;
  /** The fraction of non-zero values that become zero. */
  underflow: number;
  /** The fraction of values that round past the format's largest. */
  saturation: number;
  /** The largest absolute error, in the tensor's own units. */
  worstError: number;
  /** The least and greatest multiplier, all-zero groups aside. Absent if nothing is scaled. */
  scale?: { min: number; max: number };
  /** What the real recipe would do with the NaN or Inf that these measures leave out. */
  onNonFinite?: string;
}

export interface TensorCheck {
  name: string;
  dtype: string;
  shape: readonly number[];
  statistics: Statistics;
  /** Best first. */
  results: RecipeResult[];
}

/** The share of a check's time that its first pass takes, roughly. */
const SURVEY_SHARE = 0.2;

/** Ranks recipes on a tensor. It is read twice, however many recipes there are. */
export function checkTensor(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  progress: Progress,
): TensorCheck {
  const surveyed = survey(kernels, tensor, "drop", stage(progress, 0, SURVEY_SHARE));
  const statistics = toStatistics(tensor, surveyed.summary);
  const { count, nan, inf } = statistics;
  if (nan + inf === count) {
    throw new Failure(
      "no-finite-values",
      `"${tensor.name}" holds ${counted(nan, "NaN", "NaN")}, ${counted(inf, "Inf", "Inf")} and no finite value, so there is nothing to measure. Check it at an earlier step, or check what it was computed from.`,
    );
  }

  const trials = recipes.map((recipe) => ({
    recipe,
    scaler: scalerFor(recipe, surveyed),
    damage: noDamage(),
  }));
  for (const chunk of surveyed.rescan(stage(progress, SURVEY_SHARE, 1))) {
    for (const { recipe, scaler, damage } of trials) {
      addDamage(damage, kernels.measure(recipe, scaler.scalesOf(chunk).values));
    }
  }

  const results = trials
    .map(({ recipe, damage }) => toResult(recipe, damage, statistics, surveyed.summary.energy))
    // Two equal infinities subtract to NaN, which `||` passes over as it does 0.
    .sort((a, b) => b.sqnrDb - a.sqnrDb || a.saturation - b.saturation);
  return { name: tensor.name, dtype: tensor.dtype.name, shape: tensor.shape, statistics, results };
}

function noDamage(): Damage {
  return { noise: 0, worstError: 0, flushed: 0, saturated: 0, minScale: Infinity, maxScale: 0 };
}

function addDamage(total: Damage, part: Damage): void {
  total.noise += part.noise;
  total.worstError = Math.max(total.worstError, part.worstError);
  total.flushed += part.flushed;
  total.saturated += part.saturated;
  total.minScale = Math.min(total.minScale, part.minScale);
  total.maxScale = Math.max(total.maxScale, part.maxScale);
}

function toResult(
  recipe: Recipe,
  damage: Damage,
  { count, nan, inf, zeros }: Statistics,
  energy: number,
): RecipeResult {
  const finite = count - nan - inf;
  const nonZero = finite - zeros;
  return {
    recipe: recipe.name,
    label: recipe.label,
    format: recipe.format,
    sqnrDb: damage.noise === 0 ? Infinity : 10 * Math.log10(energy / damage.noise),
    underflow: nonZero === 0 ? 0 : damage.flushed / nonZero,
    saturation: damage.saturated / finite,
    worstError: damage.worstError,
    scale:
      recipe.scaler && nonZero > 0 ? { min: damage.minScale, max: damage.maxScale } : undefined,
    onNonFinite: finite < count ? recipe.onNonFinite(nan > 0 ? "NaN" : "Inf") : undefined,
  };
}
