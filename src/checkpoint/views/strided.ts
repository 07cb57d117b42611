import { type ByteSource, readBytes } from "../source";
import { type Axis, copyItems, dot, type ReadInto, readBySlabs, rowMajorStrides } from "./blocks";

/** Torch's view of a storage. Offset and strides are in items. */
export interface View {
  shape: readonly number[];
  strides: readonly number[];
  offset: number;
  itemBytes: number;
}

const MAX_READ_BYTES = 2 ** 18;
/** Reading through a gap this long costs less than another call to the system. */
const CHEAP_GAP_BYTES = 4096;

/** The bytes of its storage that a view needs, counted from the storage's start. */
export function reach({ shape, strides, offset, itemBytes }: View): number {
  if (shape.includes(0)) return 0;
  const last = shape.map((size) => size - 1);
  return (offset + dot(last, strides) + 1) * itemBytes;
}

/** Gives the view's items in row-major order, whatever its strides. */
export function readView(storage: ByteSource, view: View): ReadInto {
  const { shape, strides, offset, itemBytes } = view;
  const plain = rowMajorStrides(shape);
  if (shape.every((size, axis) => size <= 1 || strides[axis] === plain[axis])) {
    return (target, at) => storage.readInto(target, offset * itemBytes + at);
  }
  return readBySlabs(shape, itemBytes, (slab, bytes) => {
    const inSlab = rowMajorStrides(slab.size);
    // In the storage's order, so that each read brings in as many wanted items as it can.
    const axes = slab.size
      .map((size, axis) => ({
        size,
        from: (strides[axis] as number) * itemBytes,
        to: (inSlab[axis] as number) * itemBytes,
      }))
      .filter(({ size }) => size > 1)
      .sort((a, b) => b.from - a.from);

    const span = (some: Axis[]) =>
      some.reduce((sum, it) => sum + (it.size - 1) * it.from, itemBytes);
    const gather = ([outer, ...inner]: Axis[], from: number, to: number): void => {
      const copy = (some: Axis[], skipped: number) => {
        const read = readBytes(storage, from + skipped * (outer?.from ?? 0), span(some));
        copyItems(read, bytes, to + skipped * (outer?.to ?? 0), some, itemBytes);
      };
      if (!outer) {
        copy([], 0);
      } else if (span(inner) > MAX_READ_BYTES || outer.from - span(inner) > CHEAP_GAP_BYTES) {
        for (let i = 0; i < outer.size; i++)
          gather(inner, from + i * outer.from, to + i * outer.to);
      } else {
        const step = Math.max(1, Math.floor(MAX_READ_BYTES / Math.max(outer.from, 1)));
        for (let i = 0; i < outer.size; i += step) {
          copy([{ ...outer, size: Math.min(step, outer.size - i) }, ...inner], i);
        }
      }
    };
    gather(axes, (offset + dot(slab.start, strides)) * itemBytes, 0);
  });
}
