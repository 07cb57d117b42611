import type { FloatFormat } from "./formats";
import { type Overflow, overflowValue } from "./rounding";

type Buffer = "VALUES" | "QUANTIZED" | "RESTORED" | "SCALES" | "INVERSES" | "PEAKS" | "RESULTS";

export interface QuantizerExports extends Record<Buffer, { value: number }> {
  memory: { buffer: ArrayBuffer };
  setFormat(mantissaBits: number, minNormal: number, max: number, overflow: number): void;
  setRounding(mode: number, seed: number, start: number): void;
  quantize(rows: number, columns: number, width: number, divides: boolean): void;
  measure(rows: number, columns: number, width: number, divides: boolean): void;
  runPeaks(rows: number, columns: number, width: number): void;
  columnPeaks(from: number, to: number, columns: number): void;
  sumMagnitudes(count: number): number;
}

const ROUNDINGS = ["nearest", "stochastic", "deepspeed"] as const;

export interface Target {
  format: FloatFormat;
  overflow: Overflow;
  /** "nearest", with ties to even, unless given. */
  rounding?: (typeof ROUNDINGS)[number];
  /** For stochastic rounding. */
  seed?: number;
}

/** The values in the kernels, as a matrix. `start` is the first one's index in its tensor. */
export interface Patch {
  start: number;
  rows: number;
  columns: number;
}

/** One entry for each run of `width` values. A row's last run may be shorter. */
export interface RunScales {
  width: number;
  /** q = round(x * multiplier). */
  multipliers: Float32Array;
  /** y = q * inverse. Without them, y = q / multiplier. */
  inverses?: Float32Array;
}

/** What rounding did to some values x, which read back as y. */
export interface Damage {
  /** Σ(y - x)². Infinite if a value turned into Inf or NaN. */
  noise: number;
  /** Σ(|y| - |x|). */
  drift: number;
  worstError: number;
  /** Values whose code is zero, those that were zero already included. */
  zeros: number;
  saturated: number;
}

/** Rounds the values that the kernels hold. Arrays that it returns last until the next call. */
export class Quantizer {
  constructor(private readonly wasm: QuantizerExports) {}

  /** Takes values from memory, where `Kernels.load` takes them from a tensor. */
  load(values: Float32Array): void {
    this.floats("VALUES", values.length).set(values);
  }

  /** The largest magnitude in each run. As in torch, NaN beats Inf. */
  runPeaks({ rows, columns }: Patch, width: number): Float32Array {
    this.wasm.runPeaks(rows, columns, width);
    return this.floats("PEAKS", rows * Math.ceil(columns / width));
  }

  /** The largest magnitude in each column, over the rows from `from` up to `to`. */
  columnPeaks({ columns }: Patch, from: number, to: number): Float32Array {
    this.wasm.columnPeaks(from, to, columns);
    return this.floats("PEAKS", columns);
  }

  sumMagnitudes({ rows, columns }: Patch): number {
    return this.wasm.sumMagnitudes(rows * columns);
  }

  /** The values in the format, and those read back with their scales undone. */
  quantize(target: Target, patch: Patch, scales: RunScales) {
    const { rows, columns } = patch;
    this.prepare(target, patch, scales);
    this.wasm.quantize(rows, columns, scales.width, !scales.inverses);
    return {
      quantized: this.floats("QUANTIZED", rows * columns),
      restored: this.floats("RESTORED", rows * columns),
    };
  }

  /** Compares finite values with what `quantize` restores, in one pass that stores nothing. */
  measure(target: Target, patch: Patch, scales: RunScales): Damage {
    const { wasm } = this;
    this.prepare(target, patch, scales);
    wasm.measure(patch.rows, patch.columns, scales.width, !scales.inverses);
    const results = new Float64Array(wasm.memory.buffer, wasm.RESULTS.value, 5);
    const [noise = 0, drift = 0, worstError = 0, zeros = 0, saturated = 0] = results;
    const isLost = saturated > 0 && !Number.isFinite(overflowValue(target.format, target.overflow));
    return isLost || !Number.isFinite(noise)
      ? { noise: Infinity, drift: Infinity, worstError: Infinity, zeros, saturated }
      : { noise, drift, worstError, zeros, saturated };
  }

  private prepare(target: Target, { start }: Patch, { multipliers, inverses }: RunScales): void {
    const { format, overflow, rounding = "nearest", seed = 0 } = target;
    const pastMax = overflowValue(format, overflow);
    this.wasm.setFormat(format.mantissaBits, format.minNormal, format.max, pastMax);
    this.wasm.setRounding(ROUNDINGS.indexOf(rounding), seed, start);
    this.floats("SCALES", multipliers.length).set(multipliers);
    if (inverses) this.floats("INVERSES", inverses.length).set(inverses);
  }

  private floats(buffer: Buffer, length: number): Float32Array {
    return new Float32Array(this.wasm.memory.buffer, this.wasm[buffer].value, length);
  }
}
