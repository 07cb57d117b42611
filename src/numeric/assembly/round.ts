// Rounds four magnitudes. One that is too large for the format comes out above `largest`.
// The format comes as arguments so that the callers' loops keep it in registers.

function binadeOf(size: v128, smallestNormal: v128, largest: v128): v128 {
  const inRange = i32x4.min_s(i32x4.max_s(size, smallestNormal), largest);
  return i32x4.shl(i32x4.shr_u(inRange, 23), 23);
}

/** Nearest, ties to even, for a format with fewer exponents than float32. */
export function nearest(size: v128, dropped: i32, smallestNormal: v128, largest: v128): v128 {
  // The anchor is a float32 whose spacing is the format's at this size, so adding it rounds.
  const binade = inline.always(binadeOf(size, smallestNormal, largest));
  const anchor = i32x4.add(binade, i32x4.splat(dropped << 23));
  return f32x4.sub(f32x4.add(size, anchor), anchor);
}

/** Nearest, ties to even, for a format that has float32's exponents and so only drops bits. */
export function nearestWide(size: v128, dropped: i32): v128 {
  // Adding just under half a step, plus the lowest kept bit, carries exactly when it should.
  const droppedMask = (1 << dropped) - 1;
  const odd = v128.and(i32x4.shr_u(size, dropped), i32x4.splat(droppedMask & 1));
  const carried = i32x4.add(i32x4.add(size, odd), i32x4.splat(droppedMask >> 1));
  return v128.and(carried, i32x4.splat(~droppedMask));
}

/** `uniformAt` of `../rounding.ts`, for four indices from `index` on. */
export function uniforms(seed: i32, index: i32): v128 {
  let x = i32x4.add(i32x4.splat(index + seed * 0x9e3779b9), i32x4(0, 1, 2, 3));
  x = i32x4.mul(v128.xor(x, i32x4.shr_u(x, 16)), i32x4.splat(0x85ebca6b));
  x = i32x4.mul(v128.xor(x, i32x4.shr_u(x, 13)), i32x4.splat(0xc2b2ae35));
  x = v128.xor(x, i32x4.shr_u(x, 16));
  return f32x4.mul(f32x4.convert_i32x4_s(i32x4.shr_u(x, 8)), f32x4.splat(1.0 / 16777216.0));
}

export function stochastic(
  size: v128,
  uniform: v128,
  dropped: i32,
  smallestNormal: v128,
  largest: v128,
): v128 {
  const binade = inline.always(binadeOf(size, smallestNormal, largest));
  const step = f32x4.mul(binade, i32x4.splat((127 - 23 + dropped) << 23));
  const steps = f32x4.div(size, step);
  const below = f32x4.floor(steps);
  const up = v128.and(f32x4.lt(uniform, f32x4.sub(steps, below)), f32x4.splat(1));
  return f32x4.mul(f32x4.add(below, up), step);
}

/** Ties go away from zero, small values rise to the smallest normal, and zero wraps to 2. */
export function deepSpeed(size: v128, dropped: i32, smallestNormal: v128): v128 {
  const carried = i32x4.add(size, i32x4.splat(1 << (dropped - 1)));
  const raised = i32x4.max_s(v128.and(carried, i32x4.splat(-1 << dropped)), smallestNormal);
  return v128.bitselect(f32x4.splat(2), raised, i32x4.eq(size, i32x4.splat(0)));
}
