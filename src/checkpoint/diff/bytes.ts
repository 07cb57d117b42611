// Compares two tensors byte for byte, which is far quicker than value by value.
import { byteLength, type Progress, type Tensor } from "../../numeric/tensor";

const BLOCK_WORDS = 2 ** 16;

/**
 * The exponent bits of the values in a 32-bit word, and the lowest of each. NaN and Inf have them
 * all set, so adding the lowest carries into the sign.
 */
const EXPONENTS: Record<string, [all: number, lowest: number, signs: number]> = {
  float32: [0x7f800000, 0x00800000, 0x80000000],
  bfloat16: [0x7f807f80, 0x00800080, 0x80008000],
  float16: [0x7c007c00, 0x04000400, 0x80008000],
};

/** For equal tensors of the usual dtypes, `nonFinite` is known too, which saves a second reading. */
export function compareBytes(
  a: Tensor,
  b: Tensor,
  progress: Progress = () => {},
): { isSame: boolean; nonFinite?: boolean } {
  const total = byteLength(a);
  if (total !== byteLength(b)) return { isSame: false };
  const words = Math.min(BLOCK_WORDS, Math.ceil(total / 4));
  const [left, right] = [new Int32Array(words), new Int32Array(words)];
  const [all = 0, lowest = 0, signs = 0] = EXPONENTS[a.dtype.name] ?? [];
  let carries = 0;
  for (let at = 0; at < total; at += 4 * words) {
    // What a short last block leaves over is from the block before, which was equal.
    const length = Math.min(4 * words, total - at);
    a.readInto(new Uint8Array(left.buffer, 0, length), at);
    b.readInto(new Uint8Array(right.buffer, 0, length), at);
    const sums = exponentSums(left, right, all, lowest);
    if (sums === undefined) return { isSame: false };
    carries |= sums & signs;
    progress((at + length) / total);
  }
  return { isSame: true, nonFinite: signs === 0 ? undefined : carries !== 0 };
}

/** Undefined if the two differ. */
function exponentSums(left: Int32Array, right: Int32Array, all: number, lowest: number) {
  const [mask, one] = [all | 0, lowest | 0];
  let sums = 0;
  for (let i = 0; i < left.length; i++) {
    const word = left[i] as number;
    if (word !== right[i]) return undefined;
    sums |= ((word & mask) + one) | 0;
  }
  return sums;
}

export const haveSameBytes = (a: Tensor, b: Tensor) => compareBytes(a, b).isSame;
