import type { FloatFormat } from "../numeric/formats";
import type { Target } from "../numeric/kernels";
import type { Chunk } from "../numeric/scan";
import type { Survey } from "./survey";

/** A way to quantize: q = round(x * scale) in the target format, read back as q / scale. */
export interface Recipe extends Target {
  /** For scripts and `--recipe`: "rowwise:float8_e4m3fn". */
  name: string;
  /** For people: "fp8 e4m3fn rowwise". */
  label: string;
  /** A sentence on what the real recipe does with a tensor that holds NaN, or else Inf. */
  onNonFinite(worst: "NaN" | "Inf"): string;
  /** Left out by a recipe that does not scale. */
  scaler?(survey: Survey): Scaler;
}

/** One recipe's scales for one tensor. */
export interface Scaler {
  /** How many scales the whole tensor has. */
  count: number;
  /** The scales of the chunk now in the kernels, one for each of its equal runs. */
  scalesOf(chunk: Chunk): Scales;
}

export interface Scales {
  /** The place of `values[0]` among the tensor's scales. */
  index: number;
  values: Float32Array;
}

/** Recipes that differ only in their format. */
export interface RecipeFamily {
  formats: readonly FloatFormat[];
  create(format: FloatFormat): Recipe;
}

const UNSCALED: Scaler = { count: 0, scalesOf: () => ({ index: 0, values: Float32Array.of(1) }) };

export function scalerFor(recipe: Recipe, survey: Survey): Scaler {
  return recipe.scaler?.(survey) ?? UNSCALED;
}
