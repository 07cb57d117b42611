import { Kernels, type Summary } from "./kernels";
import { scan } from "./scan";
import { elementCount, type Progress, readElements, type Tensor } from "./tensor";
import { fitsFloat64, readWide } from "./values";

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

export function toStatistics(
  { dtype, shape }: Pick<Tensor, "dtype" | "shape">,
  summary: Summary,
): Statistics {
  const { nan, inf, zeros, absmax, absmin, sum } = summary;
  const count = elementCount(shape);
  if (dtype.kind === "complex" || nan + inf === count) {
    return { count, nan, inf, zeros, absmax: null, absmin: null, sum: null };
  }
  return { count, nan, inf, zeros, absmax, absmin: absmin === Infinity ? null : absmin, sum };
}

/** Of a tensor, from those of its pieces. */
export function mergeStatistics(tensor: Pick<Tensor, "dtype" | "shape">, pieces: Statistics[]) {
  const total = emptySummary();
  for (const { nan, inf, zeros, absmax, absmin, sum } of pieces) {
    const finite = { absmax: absmax ?? 0, absmin: absmin ?? Infinity, sum: sum ?? 0 };
    addSummary(total, { ...emptySummary(), nan, inf, zeros, ...finite });
  }
  return toStatistics(tensor, total);
}

export function statistics(kernels: Kernels, tensor: Tensor, progress: Progress): Statistics {
  if (!Kernels.loadsExactly(tensor.dtype)) {
    return (fitsFloat64(tensor.dtype) ? wideStatistics : plainStatistics)(tensor, progress);
  }
  const total = emptySummary();
  for (const _chunk of scan(kernels, tensor, progress)) addSummary(total, kernels.summarize());
  return toStatistics(tensor, total);
}

const PLAIN_CHUNK = 8192;

/** For float64, and the 16- and 32-bit integers that quantized models are packed into. */
function wideStatistics(tensor: Tensor, progress: Progress): Statistics {
  const count = elementCount(tensor.shape);
  const total = emptySummary();
  for (let start = 0; start < count; start += PLAIN_CHUNK) {
    const part = emptySummary();
    for (const value of readWide(tensor, start, Math.min(PLAIN_CHUNK, count - start))) {
      const size = Math.abs(value);
      if (size === 0) part.zeros++;
      else if (size < Infinity) {
        if (size > part.absmax) part.absmax = size;
        if (size < part.absmin) part.absmin = size;
        part.sum += value;
      } else if (size === Infinity) part.inf++;
      else part.nan++;
    }
    addSummary(total, part);
    progress(Math.min(1, (start + PLAIN_CHUNK) / count));
  }
  return toStatistics(tensor, total);
}

/** One value at a time, for any dtype. No float holds a 64-bit integer or a complex number. */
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
