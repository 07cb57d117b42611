// A stretch of zeros inside a file that has no checksum, as when one part of a parallel download or
// one block of a network file system was never written.
import { byteLength, readElements, rowLength } from "../../numeric/tensor";
import { formatBytes } from "../../protocol/bytes";
import { type AuditFinding, finding } from "./finding";
import type { Measured } from "./subject";

/** File systems lose no less than a page. Any such stretch holds one whole aligned block. */
const PAGE_BYTES = 4096;
const BLOCK_BYTES = PAGE_BYTES / 2;
const CHUNK_BYTES = 2 ** 20;
/** Where under a quarter of the values are zero, this many in a row are no chance. */
export const MIN_RUN = 16;
export const MAX_ZERO_SHARE = 0.25;
const MAX_COMPARED = 1024;

/**
 * Finds zeros that begin or end in the middle of a row of an otherwise dense matrix. Rows that were
 * pruned, padded or never trained are whole.
 */
export function holeIn(tensor: Measured): AuditFinding | undefined {
  const { count, zeros } = tensor.statistics;
  const bytesEach = tensor.dtype.bits / 8;
  if (tensor.shape.length < 2 || zeros === count || zeros * bytesEach < PAGE_BYTES) return;
  const stretches = zeroStretches(tensor).map(([from, to]) => ({
    from: Math.ceil(from / bytesEach),
    to: Math.floor(to / bytesEach),
  }));
  const inStretches = stretches.reduce((sum, { from, to }) => sum + to - from, 0);
  if (zeros - inStretches >= MAX_ZERO_SHARE * (count - inStretches)) return;
  const hole = stretches.find(
    ({ from, to }) => cutsRow(tensor, from, -1) || cutsRow(tensor, to, 1),
  );
  if (!hole) return;
  const size = formatBytes((hole.to - hole.from) * bytesEach);
  const row = Math.floor(hole.from / rowLength(tensor));
  return finding(
    {
      kind: "zero-hole",
      severity: "error",
      message: `${tensor.file?.name} has ${size} of zeros inside ${tensor.name}, from row ${row}, as when part of a download or a copy was never written. It loads without complaint.`,
      fix: "Copy or download it again, or resume from an earlier checkpoint.",
    },
    [tensor],
  );
}

/** Whether a stretch's edge is well inside a row, and the next row outward has no such zeros. */
function cutsRow(tensor: Measured, edge: number, outward: -1 | 1): boolean {
  const [length, { count }] = [rowLength(tensor), tensor.statistics];
  const column = edge % length;
  const columns = Math.min(outward < 0 ? length - column : column, MAX_COMPARED);
  if (column === 0 || columns < MIN_RUN) return false;
  // In a block-diagonal or padded matrix, the same columns are zero in the neighbouring row.
  const neighbour = outward < 0 ? edge - length : edge + length - columns;
  if (neighbour < 0 || neighbour + columns > count) return false;
  return readElements(tensor, neighbour, columns).some((it) => Number(it) !== 0);
}

/** The byte ranges, of a page or more, in which no bit is set. */
function zeroStretches(tensor: Measured): [number, number][] {
  const size = byteLength(tensor);
  const stretches: [number, number][] = [];
  let start: number | undefined;
  let previous = new Uint8Array(0);
  const end = (at: number) => {
    if (start !== undefined && at - start >= PAGE_BYTES) stretches.push([start, at]);
    start = undefined;
  };
  for (let offset = 0; offset < size; offset += CHUNK_BYTES) {
    const chunk = new Uint8Array(Math.min(CHUNK_BYTES, size - offset));
    tensor.readInto(chunk, offset);
    for (let at = 0; at < chunk.length; at += BLOCK_BYTES) {
      const block = chunk.subarray(at, at + BLOCK_BYTES);
      const first = block.findIndex((byte) => byte !== 0);
      if (first >= 0) end(offset + at + first);
      else start ??= offset + at - previous.length + previous.findLastIndex((it) => it !== 0) + 1;
      previous = block;
    }
  }
  end(size);
  return stretches;
}
