import type { Kernels } from "./kernels";
import { mergeStatistics, type Statistics, statistics } from "./statistics";
import { elementCount, type Progress, type Tensor } from "./tensor";
import { pieceOf } from "./values";

export interface Bfloat16Exports extends Record<"RAW" | "RESULTS" | "CAPACITY", { value: number }> {
  memory: { buffer: ArrayBuffer };
  summarizeBfloat16(count: number): void;
}

/** Most of most checkpoints is finite bf16, so its statistics have a kernel of their own. */
export class Bfloat16Kernel {
  private readonly codes: Uint8Array;
  private readonly results: Float64Array;

  constructor(private readonly wasm: Bfloat16Exports) {
    // RAW has room for a chunk of float64, and so for four times as many codes.
    this.codes = new Uint8Array(wasm.memory.buffer, wasm.RAW.value, wasm.CAPACITY.value * 8);
    this.results = new Float64Array(wasm.memory.buffer, wasm.RESULTS.value, 4);
  }

  /** `general` takes the chunks that hold NaN or Inf. */
  statistics(general: Kernels, tensor: Tensor, progress: Progress): Statistics {
    const total = elementCount(tensor.shape);
    const capacity = this.codes.length / 2;
    const chunks: Statistics[] = [];
    for (let start = 0; start < total; start += capacity) {
      const count = Math.min(capacity, total - start);
      tensor.readInto(this.codes.subarray(0, 2 * count), 2 * start);
      this.wasm.summarizeBfloat16(count);
      const [zeros = 0, absmax = 0, absmin = 0, sum = 0] = this.results;
      const chunk = Number.isFinite(absmax)
        ? { count, nan: 0, inf: 0, zeros, absmax, absmin, sum }
        : statistics(general, pieceOf(tensor, start, count), () => {});
      chunks.push(chunk);
      progress((start + count) / total);
    }
    return mergeStatistics(tensor, chunks);
  }
}
