// RAW to VALUES. Every conversion is exact, except that from float64.
import { INFINITY_BITS } from "./lanes";
import { RAW, TABLE, VALUES } from "./memory";

export function widenBfloat16(count: i32): void {
  const zero = i32x4.splat(0);
  for (let i = 0; i < count; i += 8) {
    const codes = v128.load(RAW + i * 2);
    v128.store(VALUES + i * 4, i16x8.shuffle(zero, codes, 0, 8, 1, 9, 2, 10, 3, 11));
    v128.store(VALUES + i * 4, i16x8.shuffle(zero, codes, 4, 12, 5, 13, 6, 14, 7, 15), 16);
  }
}

export function widenFloat16(count: i32): void {
  for (let i = 0; i < count; i += 4) {
    const codes = v128.load16x4_u(RAW + i * 2);
    const unsigned = v128.and(codes, i32x4.splat(0x7fff));
    const sign = i32x4.shl(v128.xor(codes, unsigned), 16);
    const normal = i32x4.add(i32x4.shl(unsigned, 13), i32x4.splat((127 - 15) << 23));
    // Through an integer, because arithmetic on float32 subnormals is slow on many CPUs.
    const subnormal = f32x4.mul(f32x4.convert_i32x4_s(unsigned), f32x4.splat(1.0 / 16777216.0));
    const finite = v128.bitselect(subnormal, normal, i32x4.lt_s(unsigned, i32x4.splat(0x0400)));
    const special = v128.and(i32x4.gt_s(unsigned, i32x4.splat(0x7bff)), i32x4.splat(INFINITY_BITS));
    v128.store(VALUES + i * 4, v128.or(v128.or(finite, special), sign));
  }
}

export function widenFloat64(count: i32): void {
  for (let i = 0; i < count; i++) store<f32>(VALUES + i * 4, <f32>load<f64>(RAW + i * 8));
}

/** Codes of up to 8 bits, packed low bit first from `firstBit` on, looked up in TABLE. */
export function widenCodes(count: i32, bits: i32, firstBit: i32): void {
  const mask = (1 << bits) - 1;
  for (let i = 0, bit = firstBit; i < count; i++, bit += bits) {
    const code = (<i32>load<u16>(RAW + (bit >> 3)) >> (bit & 7)) & mask;
    store<f32>(VALUES + i * 4, load<f32>(TABLE + code * 4));
  }
}
