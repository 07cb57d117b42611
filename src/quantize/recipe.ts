import type { Target } from "../numeric/quantizer";
import type { Statistics } from "../numeric/statistics";
import type { Tensor } from "../numeric/tensor";

/** Which values share a scale. A tensor is a matrix whose rows lie along its last dimension. */
export type Grain =
  | { kind: "tensor" }
  | { kind: "row" }
  /** Runs within a row. */
  | { kind: "run"; width: number }
  /** Runs of the flattened tensor, which may cross rows. */
  | { kind: "flat"; width: number }
  /** Squares of the last two dimensions. */
  | { kind: "tile"; width: number }
  /** Each column of each expert's rows. Without `offsets`, the first dimension is the experts. */
  | { kind: "expert"; offsets?: readonly number[] };

/** One entry for each group of values. */
export interface Scales {
  /** q = round(x * multiplier). */
  multipliers: Float32Array;
  /** y = q * inverse. Without them, y = q / multiplier. */
  inverses?: Float32Array;
  /** As the library keeps them. */
  stored: Float32Array;
}

export interface Scaling {
  grain: Grain;
  /** Whether `scalesFor` reads the whole tensor's amax, which then takes a pass of its own. */
  needsAmax?: boolean;
  /** `peaks` holds the amax of each group. */
  scalesFor(peaks: Float32Array, amax: number): Scales;
}

export type Layout = Pick<Tensor, "dtype" | "shape">;

/** A way to quantize one tensor. */
export interface Recipe extends Target {
  /** For scripts and `--recipe`: "rowwise:float8_e4m3fn". */
  name: string;
  /** For people: "fp8 e4m3fn rowwise". */
  label: string;
  /** Left out by a plain cast. */
  scaling?: Scaling;
  /** Clipping the top of each group's range is part of its design, and no sign of trouble. */
  clipsByDesign?: boolean;
  /** A sentence on what the real recipe does with a tensor that holds NaN, or else Inf. */
  onNonFinite(worst: "NaN" | "Inf"): string;
  /** Why it cannot take this tensor, if it cannot. */
  objection?(tensor: Layout): string | undefined;
  /** Sentences on the library's quirks, where this tensor meets them. */
  caveats?(tensor: Layout, statistics: Statistics): (string | false)[];
}

/** What some recipes need beyond the tensor. */
export interface RecipeOptions {
  /** Where each expert's rows end. */
  offsets?: readonly number[];
  /** Earlier steps' amax, for delayed scaling. */
  amaxHistory?: readonly number[];
  /** Rounds stochastically, with this seed. */
  seed?: number;
  /** MX changed after torchao 0.18. */
  torchao?: "0.18" | "0.19";
}

export type RecipeFamily = (options: RecipeOptions) => Recipe[];

/** Scales that are kept as the multipliers they are. */
export function multipliersFrom(peaks: Float32Array, scaleOf: (amax: number) => number): Scales {
  const multipliers = peaks.map(scaleOf);
  return { multipliers, stored: multipliers };
}

export function blankScales(count: number): Required<Scales> {
  const all = new Float32Array(3 * count);
  return {
    multipliers: all.subarray(0, count),
    inverses: all.subarray(count, 2 * count),
    stored: all.subarray(2 * count),
  };
}

export function unlessRowsDivideBy(block: number): Recipe["objection"] {
  return ({ shape }) => {
    const length = shape.at(-1) ?? 1;
    if (length % block === 0) return undefined;
    return `it needs a last dimension that is a multiple of ${block}, and this one is ${length}. Pad it to ${Math.ceil(length / block) * block}`;
  };
}
