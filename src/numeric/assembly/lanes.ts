// Small operations on four float32 lanes. Non-negative floats order as their bits do, with Inf
// and then NaN on top, so magnitudes are compared as integers, which is faster.

export const MAGNITUDE: i32 = 0x7fffffff;
export const INFINITY_BITS: i32 = 0x7f800000;

/** The four values at `at`, with zeros in place of those from `end` on. */
export function loadBefore(at: usize, end: usize): v128 {
  const inside = i32x4.lt_s(i32x4(0, 4, 8, 12), i32x4.splat(<i32>(end - at)));
  return v128.and(v128.load(at), inside);
}

export function lowPair(x: v128): v128 {
  return f64x2.promote_low_f32x4(x);
}

export function highPair(x: v128): v128 {
  return f64x2.promote_low_f32x4(i64x2.shuffle(x, x, 1, 1));
}

/** The four squares, added in pairs. In float64 no float32's square overflows or vanishes. */
export function squares(x: v128): v128 {
  const low = lowPair(x);
  const high = highPair(x);
  return f64x2.add(f64x2.mul(low, low), f64x2.mul(high, high));
}

export function sumOfPair(x: v128): f64 {
  return f64x2.extract_lane(x, 0) + f64x2.extract_lane(x, 1);
}

export function sumOfCounts(x: v128): i32 {
  const pairs = i32x4.add(x, i32x4.shuffle(x, x, 2, 3, 0, 1));
  return i32x4.extract_lane(pairs, 0) + i32x4.extract_lane(pairs, 1);
}

export function largestMagnitude(x: v128): f32 {
  const pairs = i32x4.max_s(x, i32x4.shuffle(x, x, 2, 3, 0, 1));
  return reinterpret<f32>(max(i32x4.extract_lane(pairs, 0), i32x4.extract_lane(pairs, 1)));
}
