// Some tensors' bytes have to be worked out: gathered, inflated, assembled. Scans read them in
// small pieces, so the last few blocks are kept.
import type { Tensor } from "../../numeric/tensor";

export type ReadInto = Tensor["readInto"];

const KEPT_BYTES = 32 * 2 ** 20;
/** A diff of two scaled tensors has this many in hand, however large they are. */
const MIN_KEPT = 4;
const MAX_KEPT = 16;

/** The most recently used first. */
const kept: { owner: object; start: number; bytes: Uint8Array }[] = [];

/** `blockAt` makes the block that holds a given byte, and says where that block starts. */
export function readByBlocks(
  blockAt: (offset: number) => { start: number; bytes: Uint8Array },
): ReadInto {
  const owner = {};
  return (target, offset) => {
    for (let done = 0; done < target.length; ) {
      const at = offset + done;
      const place = kept.findIndex(
        (it) => it.owner === owner && at >= it.start && at < it.start + it.bytes.length,
      );
      const block = (place >= 0 && kept.splice(place, 1)[0]) || { owner, ...blockAt(at) };
      kept.unshift(block);
      evict();
      const part = block.bytes.subarray(at - block.start, at - block.start + target.length - done);
      if (part.length === 0) throw new RangeError(`Read to byte ${at}, past the end of a tensor.`);
      target.set(part, done);
      done += part.length;
    }
  };
}

function evict(): void {
  const total = () => kept.reduce((sum, { bytes }) => sum + bytes.length, 0);
  while (kept.length > MAX_KEPT || (kept.length > MIN_KEPT && total() > KEPT_BYTES)) kept.pop();
}

/** A rectangular part of a tensor. */
export interface Box {
  start: readonly number[];
  size: readonly number[];
}

export function rowMajorStrides(shape: readonly number[]): number[] {
  const strides: number[] = [];
  shape.reduceRight((stride, size, axis) => {
    strides[axis] = stride;
    return stride * size;
  }, 1);
  return strides;
}

export function dot(a: readonly number[], b: readonly number[]): number {
  return a.reduce((sum, value, axis) => sum + value * (b[axis] as number), 0);
}

const SLAB_BYTES = 8 * 2 ** 20;

/** Reads through slabs: boxes that are contiguous in row-major order. `fill` gets zeroed bytes. */
export function readBySlabs(
  shape: readonly number[],
  itemBytes: number,
  fill: (slab: Box, bytes: Uint8Array) => void,
): ReadInto {
  return readByBlocks((offset) => {
    const strides = rowMajorStrides(shape);
    const index = Math.floor(offset / itemBytes);
    const cut = strides.findIndex((stride) => stride * itemBytes <= SLAB_BYTES);
    const start: number[] = [];
    const size = shape.map((length, axis) => {
      const stride = strides[axis] as number;
      const step =
        axis < cut ? 1 : axis > cut ? length : Math.floor(SLAB_BYTES / (stride * itemBytes));
      const position = Math.floor(index / stride) % length;
      start[axis] = position - (position % step);
      return Math.min(step, length - position + (position % step));
    });
    const bytes = new Uint8Array(size.reduce((product, it) => product * it, itemBytes));
    fill({ start, size }, bytes);
    return { start: dot(start, strides) * itemBytes, bytes };
  });
}

/** One dimension of a copy. Strides are in bytes. */
export interface Axis {
  size: number;
  from: number;
  to: number;
}

/** Copies the items that `axes` reach. Both arrays start their buffers, and hold whole items. */
export function copyItems(
  source: Uint8Array,
  target: Uint8Array,
  targetOffset: number,
  axes: readonly Axis[],
  itemBytes: number,
): void {
  const unit = Math.min(itemBytes, 4);
  const Words = unit === 4 ? Uint32Array : unit === 2 ? Uint16Array : Uint8Array;
  const from = new Words(source.buffer as ArrayBuffer);
  const to = new Words(target.buffer as ArrayBuffer);
  const words = { size: itemBytes / unit, from: unit, to: unit };
  const all = [...axes, words].filter(({ size }) => size > 1);
  const copy = (depth: number, read: number, write: number): void => {
    const axis = all[depth] ?? words;
    const [readStep, writeStep] = [axis.from / unit, axis.to / unit];
    const isInnermost = depth >= all.length - 1;
    for (let i = 0; i < axis.size; i++, read += readStep, write += writeStep) {
      if (isInnermost) to[write] = from[read] as number;
      else copy(depth + 1, read, write);
    }
  };
  copy(0, 0, targetOffset / unit);
}
