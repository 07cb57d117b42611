// A 16-bit tensor has few distinct values. Where many of them share a scale, it is quicker to
// count the codes in one pass, and then round each distinct value once.
import { CODES, CodeCounter } from "../numeric/code-counter";
import { DTYPES, type Dtype } from "../numeric/dtypes";
import { BFLOAT16, FLOAT16 } from "../numeric/formats";
import type { Kernels, Summary } from "../numeric/kernels";
import { decode, round } from "../numeric/rounding";
import { type Share, spanOf } from "../numeric/scan";
import { emptySummary } from "../numeric/statistics";
import { elementCount, type Progress, rowLength, type Tensor } from "../numeric/tensor";
import { addHarm, type Harm, noHarm, noteScales } from "./harm";
import type { Recipe } from "./recipe";

/** Below these sizes, the work for each table or each row outweighs what counting saves. */
const MIN_VALUES = 2 ** 20;
const MIN_ROW = 128;

const SIGN_BIT = CODES / 2;

/** Distinct magnitudes, and how often each occurs. Rounding treats both signs alike. */
export interface ValueCounts {
  sizes: number[];
  counts: number[];
  /** Of the finite values, with their signs. */
  sum: number;
}

/** Rows that every rowwise recipe scales alike. */
export interface RowClass extends ValueCounts {
  /** That of one of the rows. */
  amax: number;
}

export function isCountable(
  { counter }: Kernels,
  tensor: Tensor,
  { scaling, rounding }: Recipe,
): boolean {
  if (!CodeCounter.counts(tensor.dtype) || elementCount(tensor.shape) < MIN_VALUES || rounding)
    return false;
  if (scaling?.grain.kind !== "row") return !scaling || scaling.grain.kind === "tensor";
  return rowLength(tensor) >= MIN_ROW && rowLength(tensor) <= counter.capacity;
}

export const isRowwise = ({ scaling }: Recipe) => scaling?.grain.kind === "row";

export function countValues(
  { counter }: Kernels,
  tensor: Tensor,
  share: Share,
  progress: Progress,
): ValueCounts[] {
  const [from, to] = spanOf(tensor, share);
  const table = counter.table(0).fill(0);
  const parts: ValueCounts[] = [];
  for (let start = from, loads = 1; start < to; start += counter.capacity, loads++) {
    const count = Math.min(counter.capacity, to - start);
    counter.load(tensor, start, count);
    counter.count(0, count, 0);
    if (loads % LOADS_BEFORE_OVERFLOW === 0) parts.push(drain(tensor.dtype, table));
    progress((start + count - from) / (to - from));
  }
  return [...parts, drain(tensor.dtype, table)];
}

/** The tables hold 32 bits, and a load up to 2^17 codes. */
const LOADS_BEFORE_OVERFLOW = 2 ** 14;

/**
 * Power-of-two scales put a tensor's rows into a handful of classes, each with its own table.
 * Gives up if there are more classes than tables.
 */
export function countValuesByRow(
  { counter }: Kernels,
  tensor: Tensor,
  rowwise: readonly Recipe[],
  share: Share,
  progress: Progress,
): RowClass[] | undefined {
  const { dtype } = tensor;
  const classes: { key: string; amax: number }[] = [];
  const classOfCode = new Int8Array(SIGN_BIT).fill(-1);
  const classify = (code: number) => {
    const amax = valueOfCode(dtype, code);
    const key = amax === 0 ? "zeros" : rowwise.map((recipe) => multiplierFor(recipe, amax)).join();
    const known = classes.findIndex((it) => it.key === key);
    if (known >= 0 || classes.length === counter.tableCount) return known;
    counter.table(classes.length).fill(0);
    return classes.push({ key, amax }) - 1;
  };
  const parts: RowClass[] = [];
  const drainAll = () =>
    parts.push(
      ...classes.map(({ amax }, index) => ({ amax, ...drain(dtype, counter.table(index)) })),
    );

  const [from, to] = spanOf(tensor, share);
  const columns = rowLength(tensor);
  const step = counter.capacity - (counter.capacity % columns);
  for (let start = from, loads = 1; start < to; start += step, loads++) {
    const count = Math.min(step, to - start);
    counter.load(tensor, start, count);
    const codes = counter.largestCodes(dtype, count / columns, columns);
    for (let row = 0; row < codes.length; row++) {
      const code = codes[row] as number;
      if (classOfCode[code] === -1) classOfCode[code] = classify(code);
      if (classOfCode[code] === -1) return undefined;
      counter.count(row * columns, columns, classOfCode[code] as number);
    }
    if (loads % LOADS_BEFORE_OVERFLOW === 0) drainAll();
    progress((start + count - from) / (to - from));
  }
  drainAll();
  return parts;
}

export function summaryOf(parts: readonly ValueCounts[]): Summary & { magnitude: number } {
  const summary = { ...emptySummary(), magnitude: 0 };
  for (const { sizes, counts, sum } of parts) {
    summary.sum += sum;
    sizes.forEach((size, index) => {
      const count = counts[index] as number;
      if (Number.isNaN(size)) summary.nan += count;
      else if (size === Infinity) summary.inf += count;
      else if (size === 0) summary.zeros += count;
      else {
        summary.absmax = Math.max(summary.absmax, size);
        summary.absmin = Math.min(summary.absmin, size);
        summary.magnitude += size * count;
        summary.energy += size * size * count;
      }
    });
  }
  return summary;
}

/** As the kernels measure it, for values that share the scale of `amax`. NaN and Inf read as 0. */
export function harmTo({ sizes, counts }: ValueCounts, recipe: Recipe, amax: number): Harm {
  const { format, overflow } = recipe;
  const unbounded = { ...format, max: Infinity };
  const multiplier = multiplierFor(recipe, amax);
  const harm = noHarm();
  noteScales(harm, Float32Array.of(multiplier), Float32Array.of(amax));
  sizes.forEach((stored, index) => {
    const count = counts[index] as number;
    const size = Number.isFinite(stored) ? stored : 0;
    const scaled = Math.fround(size * multiplier);
    const code = round(format, scaled, overflow);
    const restored = Math.fround(code / multiplier);
    const error = Number.isFinite(restored) ? Math.fround(restored - size) : Infinity;
    const isOver = scaled > format.max && round(unbounded, scaled, overflow) > format.max;
    addHarm(harm, {
      noise: error * error * count,
      drift: error * count,
      worstError: Math.abs(error),
      zeros: code === 0 ? count : 0,
      saturated: isOver ? count : 0,
    });
  });
  return harm;
}

function multiplierFor({ scaling }: Recipe, amax: number): number {
  return scaling?.scalesFor(Float32Array.of(amax), amax).multipliers[0] ?? 1;
}

/** Reads a table's counts, and clears it. */
function drain(dtype: Dtype, table: Uint32Array): ValueCounts {
  const found: ValueCounts = { sizes: [], counts: [], sum: 0 };
  for (let code = 0; code < SIGN_BIT; code++) {
    const positive = table[code] as number;
    const negative = table[code + SIGN_BIT] as number;
    if (positive + negative === 0) continue;
    const size = valueOfCode(dtype, code);
    found.sizes.push(size);
    found.counts.push(positive + negative);
    if (Number.isFinite(size)) found.sum += size * (positive - negative);
  }
  table.fill(0);
  return found;
}

function valueOfCode(dtype: Dtype, code: number): number {
  return decode(dtype === DTYPES.bfloat16 ? BFLOAT16 : FLOAT16, code);
}
