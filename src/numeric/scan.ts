import type { Kernels } from "./kernels";
import { elementCount, type Progress, rowLength, type Tensor } from "./tensor";

/** The values now in the kernels: some whole rows, or a piece of one row that is too long. */
export interface Chunk {
  /** The row-major index of its first value. */
  start: number;
  count: number;
  /** The first row that it touches. */
  row: number;
}

/** Loads a tensor into the kernels chunk by chunk, so memory does not grow with its size. */
export function* scan(kernels: Kernels, tensor: Tensor, progress: Progress): Generator<Chunk> {
  const { capacity } = kernels;
  const total = elementCount(tensor.shape);
  const columns = rowLength(tensor);
  for (let start = 0; start < total; ) {
    const count =
      columns <= capacity
        ? Math.min(capacity - (capacity % columns), total - start)
        : Math.min(capacity, columns - (start % columns));
    kernels.load(tensor, start, count);
    yield { start, count, row: Math.floor(start / columns) };
    start += count;
    progress(start / total);
  }
}
