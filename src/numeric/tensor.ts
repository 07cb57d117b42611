import type { Dtype, Element } from "./dtypes";

/** Values that can be read in pieces, wherever they are kept. */
export interface Tensor {
  name: string;
  dtype: Dtype;
  /** Counts values, even where several share a byte. */
  shape: readonly number[];
  /** Fills `target` with the tensor's row-major bytes from `offset` on. */
  readInto(target: Uint8Array, offset: number): void;
}

/** Told the finished fraction of some work, often. It may throw to cancel that work. */
export type Progress = (fraction: number) => void;

/** Maps one part's own progress into its share, `from` to `to`, of the whole. */
export function stage(progress: Progress, from: number, to: number): Progress {
  return (fraction) => progress(from + fraction * (to - from));
}

export function elementCount(shape: readonly number[]): number {
  // Huge sizes beside a zero would otherwise multiply to Infinity, and then to NaN.
  return shape.includes(0) ? 0 : shape.reduce((product, size) => product * size, 1);
}

export function byteLength({ dtype, shape }: Pick<Tensor, "dtype" | "shape">): number {
  return (elementCount(shape) * dtype.bits) / 8;
}

/** A tensor is taken as a matrix whose rows lie along its last dimension. A scalar is 1 x 1. */
export function rowLength({ shape }: Tensor): number {
  return shape.at(-1) ?? 1;
}

/** The bytes that hold `count` values from index `start`, and the bit where the first begins. */
export function byteSpan({ bits }: Dtype, start: number, count: number) {
  const firstBit = (start * bits) % 8;
  return {
    offset: Math.floor((start * bits) / 8),
    length: Math.ceil((firstBit + count * bits) / 8),
    firstBit,
  };
}

/** Up to `limit` values from index `start`, in row-major order. */
export function readElements(tensor: Tensor, start: number, limit: number): Element[] {
  const { dtype } = tensor;
  const count = Math.min(limit, elementCount(tensor.shape) - start);
  const { offset, length, firstBit } = byteSpan(dtype, start, count);
  const bytes = new Uint8Array(length);
  tensor.readInto(bytes, offset);
  const view = new DataView(bytes.buffer);
  const elements: Element[] = [];
  for (let i = 0; i < count; i++) elements.push(dtype.read(view, firstBit + i * dtype.bits));
  return elements;
}
