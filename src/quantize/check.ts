import { Failure } from "../failure";
import { DTYPES, type Dtype } from "../numeric/dtypes";
import type { FloatFormat } from "../numeric/formats";
import type { Kernels } from "../numeric/kernels";
import { type Share, WHOLE } from "../numeric/scan";
import { type Statistics, toStatistics } from "../numeric/statistics";
import type { Progress, Tensor } from "../numeric/tensor";
import { counted } from "../protocol/format";
import { admit, type Skipped } from "./admit";
import type { Harm } from "./harm";
import type { Recipe } from "./recipe";
import { combine, type Tally, tally } from "./tally";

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
  /** By what fraction magnitudes grow in sum. Below zero, they shrink. */
  bias: number;
  /** The least and greatest multiplier, all-zero groups aside. Absent if nothing is scaled. */
  scale?: { min: number; max: number };
  clipsByDesign?: boolean;
  /** The library's quirks that this tensor meets. */
  caveats: string[];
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
  skipped: Skipped[];
}

/** One thread's part of a check, as plain data. */
export interface CheckShare extends Pick<TensorCheck, "name" | "dtype" | "shape" | "skipped"> {
  tally: Tally;
}

/** Ranks recipes on a tensor. It is read up to four times, however many recipes there are. */
export function checkTensor(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  progress: Progress,
): TensorCheck {
  return finishCheck([checkShare(kernels, tensor, recipes, WHOLE, progress)], recipes);
}

export function checkShare(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  share: Share,
  progress: Progress,
): CheckShare {
  const { fitting, skipped } = admit(tensor, recipes);
  const { name, dtype, shape } = tensor;
  return {
    name,
    dtype: dtype.name,
    shape,
    skipped,
    tally: tally(kernels, tensor, fitting, share, progress),
  };
}

/** Needs neither the tensor nor the kernels. */
export function finishCheck(
  shares: readonly CheckShare[],
  recipes: readonly Recipe[],
): TensorCheck {
  const { name, dtype, shape, skipped } = shares[0] as CheckShare;
  const fitting = recipes.filter((recipe) => !skipped.some((it) => it.recipe === recipe.name));
  const { summary, harms } = combine(
    shares.map(({ tally }) => tally),
    fitting,
  );
  const layout = { shape, dtype: Object.values(DTYPES).find((it) => it.name === dtype) as Dtype };
  const statistics = toStatistics(layout, summary);
  const { count, nan, inf } = statistics;
  if (nan + inf === count) {
    throw new Failure(
      "no-finite-values",
      `"${name}" holds ${counted(nan, "NaN", "NaN")}, ${counted(inf, "Inf", "Inf")} and no finite value, so there is nothing to measure. Check it at an earlier step, or check what it was computed from.`,
    );
  }

  const results = fitting
    .map((recipe, index) => ({
      ...toResult(recipe, harms[index] as Harm, statistics, summary),
      caveats: (recipe.caveats?.(layout, statistics) ?? []).filter((caveat) => caveat !== false),
    }))
    // Two equal infinities subtract to NaN, which `||` passes over as it does 0.
    .sort((a, b) => b.sqnrDb - a.sqnrDb || a.saturation - b.saturation);
  return { name, dtype, shape, statistics, results, skipped };
}

export function decibels(signal: number, noise: number): number {
  return noise === 0 ? Infinity : 10 * Math.log10(signal / noise);
}

function toResult(
  recipe: Recipe,
  harm: Harm,
  { count, nan, inf, zeros }: Statistics,
  { energy, magnitude }: Tally["summary"],
): Omit<RecipeResult, "caveats"> {
  const finite = count - nan - inf;
  const nonZero = finite - zeros;
  // NaN and Inf were read as zeros. DeepSpeed makes no zeros at all, even of zeros.
  const flushed = Math.max(0, harm.zeros - (count - nonZero));
  return {
    recipe: recipe.name,
    label: recipe.label,
    format: recipe.format,
    sqnrDb: decibels(energy, harm.noise),
    underflow: nonZero === 0 ? 0 : flushed / nonZero,
    saturation: harm.saturated / finite,
    worstError: harm.worstError,
    bias: nonZero === 0 ? 0 : harm.drift / magnitude,
    scale: recipe.scaling && nonZero > 0 ? { min: harm.minScale, max: harm.maxScale } : undefined,
    clipsByDesign: recipe.clipsByDesign,
    onNonFinite: finite < count ? recipe.onNonFinite(nan > 0 ? "NaN" : "Inf") : undefined,
  };
}
