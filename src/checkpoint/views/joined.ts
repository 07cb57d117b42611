// Tensors whose parts several ranks wrote.
import { elementCount } from "../../numeric/tensor";
import { type Box, copyItems, dot, type ReadInto, readBySlabs, rowMajorStrides } from "./blocks";

export interface Run {
  bytes: number;
  readInto: ReadInto;
}

export function partOf({ readInto }: Pick<Run, "readInto">, start: number, bytes: number): Run {
  return { bytes, readInto: (target, offset) => readInto(target, start + offset) };
}

export function concatenated(runs: readonly Run[]): Run {
  return {
    bytes: runs.reduce((sum, run) => sum + run.bytes, 0),
    readInto(target, offset) {
      let start = 0;
      for (const run of runs) {
        const from = Math.max(offset, start);
        const to = Math.min(offset + target.length, start + run.bytes);
        if (from < to) run.readInto(target.subarray(from - offset, to - offset), from - start);
        start += run.bytes;
      }
    },
  };
}

export interface Chunk extends Box {
  readInto: ReadInto;
}

/** The chunks must tile the shape. */
export function assembled(shape: readonly number[], itemBytes: number, chunks: Chunk[]): ReadInto {
  const isWholeRows = ({ size }: Box) => size.every((it, axis) => axis === 0 || it === shape[axis]);
  if (chunks.every(isWholeRows)) {
    const runs = chunks
      .toSorted((a, b) => (a.start[0] ?? 0) - (b.start[0] ?? 0))
      .map(({ size, readInto }) => ({ bytes: elementCount(size) * itemBytes, readInto }));
    return concatenated(runs).readInto;
  }
  return readBySlabs(shape, itemBytes, (slab, bytes) => {
    const inSlab = rowMajorStrides(slab.size);
    for (const chunk of chunks) {
      const shared = overlap(slab, chunk);
      if (shared.size.includes(0)) continue;
      const offsetIn = (box: Box) =>
        itemBytes *
        (dot(shared.start, rowMajorStrides(box.size)) - dot(box.start, rowMajorStrides(box.size)));
      // A slab spans its inner dimensions, so what it shares with a chunk is contiguous there.
      const part = new Uint8Array(elementCount(shared.size) * itemBytes);
      chunk.readInto(part, offsetIn(chunk));
      const axes = rowMajorStrides(shared.size).map((stride, axis) => ({
        size: shared.size[axis] as number,
        from: stride * itemBytes,
        to: (inSlab[axis] as number) * itemBytes,
      }));
      copyItems(part, bytes, offsetIn(slab), axes, itemBytes);
    }
  });
}

function overlap(a: Box, b: Box): Box {
  const end = (box: Box, axis: number) => (box.start[axis] as number) + (box.size[axis] as number);
  const start = a.start.map((from, axis) => Math.max(from, b.start[axis] as number));
  const size = start.map((from, axis) => Math.max(0, Math.min(end(a, axis), end(b, axis)) - from));
  return { start, size };
}
