import { Kernels, type Summary } from "./kernels";
import { scan } from "./scan";
import { elementCount, type Progress, readElements, type Tensor } from "./tensor";

/** The last three cover finite values. They are null if there are none, and for complex ones. */
export interface Statistics {
  count: number;
  nan: number;
  /** Of either sign. */
  inf: number;
  /** -0 included. */
  zeros: number;
  absmax: number | null;
  /** The smallest magnitude above zero. */
  absmin: number | null;
  sum: number | null;
}

export function emptySummary(): Summary {
  return { nan: 0, inf: 0, zeros: 0, absmax: 0, absmin: Infinity, sum: 0, energy: 0 };
}

export function addSummary(total: Summary, part: Summary): void {
  total.nan += part.nan;
  total.inf += part.inf;
  total.zeros += part.zeros;
  total.absmax = Math.max(total.absmax, part.absmax);
  total.absmin = Math.min(total.absmin, part.absmin);
  total.sum += part.sum;
  total.energy += part.energy;
}

export function toStatistics({ dtype, shape }: Tensor, summary: Summary): Statistics {
  const { nan, inf, zeros, absmax, absmin, sum } = summary;
  const count = elementCount(shape);
  if (dtype.kind === "complex" || nan + inf === count) {
    return { count, nan, inf, zeros, absmax: null, absmin: null, sum: null };
  }
  return { count, nan, inf, zeros, absmax, absmin: absmin === Infinity ? null : absmin, sum };
}

export function statistics(kernels: Kernels, tensor: Tensor, progress: Progress): Statistics {
  if (!Kernels.loadsExactly(tensor.dtype)) return plainStatistics(tensor, progress);
  const total = emptySummary();
  for (const _chunk of scan(kernels, tensor, progress)) addSummary(total, kernels.summarize());
  return toStatistics(tensor, total);
}

const PLAIN_CHUNK = 8192;

/** One value at a time, for any dtype. Float32 cannot hold wide integers, float64 or complex. */
export function plainStatistics(tensor: Tensor, progress: Progress): Statistics {
  const count = elementCount(tensor.shape);
  const total = emptySummary();
  // Exact, because large 64-bit integers may cancel and leave only digits that a float drops.
  let integerSum = 0n;
  for (let start = 0; start < count; start += PLAIN_CHUNK) {
    const part = emptySummary();
    for (const element of readElements(tensor, start, PLAIN_CHUNK)) {
      const size = Array.isArray(element)
        ? Math.max(Math.abs(element[0]), Math.abs(element[1]))
        : Math.abs(Number(element));
      if (Number.isNaN(size)) part.nan++;
      else if (size === Infinity) part.inf++;
      else if (size === 0) part.zeros++;
      else {
        part.absmax = Math.max(part.absmax, size);
        part.absmin = Math.min(part.absmin, size);
        if (typeof element === "bigint") integerSum += element;
        if (typeof element === "number") part.sum += element;
      }
    }
    addSummary(total, part);
    progress(Math.min(1, (start + PLAIN_CHUNK) / count));
  }
  total.sum += Number(integerSum);
  return toStatistics(tensor, total);
}
