import type { Kernels } from "./kernels";
import type { Patch } from "./quantizer";
import { elementCount, type Progress, rowLength, type Tensor } from "./tensor";

/** The values now in the kernels: some whole rows, or a piece of one row that is too long. */
export interface Chunk extends Patch {
  count: number;
  /** The place of its first value. */
  row: number;
  column: number;
}

/** One of several equal shares of a tensor's rows, for one of several threads. */
export interface Share {
  index: number;
  of: number;
}

export const WHOLE: Share = { index: 0, of: 1 };

/** The row-major indices at which a share begins and ends. */
export function spanOf(tensor: Tensor, { index, of }: Share): [from: number, to: number] {
  const columns = rowLength(tensor);
  const rows = columns === 0 ? 0 : elementCount(tensor.shape) / columns;
  const edge = (share: number) => Math.ceil((rows * share) / of) * columns;
  return [edge(index), edge(index + 1)];
}

/** Loads a tensor into the kernels chunk by chunk, so memory does not grow with its size. */
export function* scan(
  kernels: Kernels,
  tensor: Tensor,
  progress: Progress,
  share = WHOLE,
): Generator<Chunk> {
  const { capacity } = kernels;
  const [from, to] = spanOf(tensor, share);
  const length = rowLength(tensor);
  for (let start = from; start < to; ) {
    const column = start % length;
    const columns = Math.min(capacity, length - column);
    const rows =
      length > capacity ? 1 : Math.min(Math.floor(capacity / length), (to - start) / length);
    const count = rows * columns;
    kernels.load(tensor, start, count);
    yield { start, count, rows, columns, row: Math.floor(start / length), column };
    start += count;
    progress((start - from) / (to - from));
  }
}
