// The checksum of a zip entry, eight bytes at a time.
import type { ByteSource } from "../source";

const POLYNOMIAL = 0xedb88320;
const BLOCK_BYTES = 2 ** 20;

/** Row `n` holds the checksum of each byte followed by `n` zeros. */
const TABLE = new Int32Array(8 * 256).map((_, index) => {
  let sum = index & 255;
  for (let bits = 8 + 8 * (index >> 8); bits > 0; bits--) {
    sum = (sum >>> 1) ^ (sum & 1 ? POLYNOMIAL : 0);
  }
  return sum;
});

const lookUp = (row: number, byte: number) => TABLE[256 * row + (byte & 255)] as number;

const ofWord = (row: number, word: number) =>
  lookUp(row + 3, word) ^
  lookUp(row + 2, word >>> 8) ^
  lookUp(row + 1, word >>> 16) ^
  lookUp(row, word >>> 24);

export function crc32(source: ByteSource): number {
  const block = new Uint8Array(Math.min(BLOCK_BYTES, source.size));
  const view = new DataView(block.buffer);
  let sum = -1;
  for (let start = 0; start < source.size; start += block.length) {
    const length = Math.min(block.length, source.size - start);
    source.readInto(block.subarray(0, length), start);
    let at = 0;
    for (; at + 8 <= length; at += 8) {
      sum = ofWord(4, sum ^ view.getInt32(at, true)) ^ ofWord(0, view.getInt32(at + 4, true));
    }
    for (; at < length; at++) sum = (sum >>> 8) ^ lookUp(0, sum ^ view.getUint8(at));
  }
  return ~sum >>> 0;
}
