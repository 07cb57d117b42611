import { type Kernels, MAX_EXPONENT, MIN_EXPONENT } from "./kernels";
import { scan } from "./scan";
import type { Progress, Tensor } from "./tensor";

/** Finite, non-zero values by size. `counts[i]` is for [2^e, 2^(e+1)), e = minExponent + i. */
export interface ExponentHistogram {
  minExponent: number;
  /** Starts and ends with a count above zero, or is empty. */
  counts: number[];
}

export function exponentHistogram(
  kernels: Kernels,
  tensor: Tensor,
  progress: Progress,
): ExponentHistogram {
  let counts = new Float64Array(MAX_EXPONENT - MIN_EXPONENT + 1);
  for (const _chunk of scan(kernels, tensor, progress)) {
    const part = kernels.countBinades();
    counts = counts.map((count, bin) => count + (part[bin] as number));
  }
  const first = counts.findIndex((count) => count > 0);
  if (first < 0) return { minExponent: 0, counts: [] };
  const last = counts.findLastIndex((count) => count > 0);
  return { minExponent: MIN_EXPONENT + first, counts: [...counts.subarray(first, last + 1)] };
}
