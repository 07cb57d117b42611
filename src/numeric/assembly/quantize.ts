// VALUES is cut into equal runs, and run i is multiplied by SCALES[i] before it is rounded.
import { largestMagnitude, loadBefore, MAGNITUDE, squares, sumOfCounts, sumOfPair } from "./lanes";
import { QUANTIZED, SCALES, setResult, VALUES } from "./memory";

let droppedBits: i32 = 0;
let minNormal: f32 = 0;
let limit: f32 = 0;
let pastLimit: f32 = 0;

/** `overflow` is what a magnitude that rounds past `largest` becomes. */
export function setFormat(
  mantissaBits: i32,
  smallestNormal: f32,
  largest: f32,
  overflow: f32,
): void {
  droppedBits = 23 - mantissaBits;
  minNormal = smallestNormal;
  limit = largest;
  pastLimit = overflow;
}

/**
 * Rounds magnitudes to nearest, ties to even. One that is too large comes out above `largest`.
 * The format comes as arguments so that the callers' loops keep it in registers.
 */
function round(size: v128, dropped: i32, smallestNormal: v128, largest: v128, wide: bool): v128 {
  if (wide) {
    // Adding just under half a step, plus the lowest kept bit, carries exactly when it should.
    const droppedMask = (1 << dropped) - 1;
    const odd = v128.and(i32x4.shr_u(size, dropped), i32x4.splat(droppedMask & 1));
    const carried = i32x4.add(i32x4.add(size, odd), i32x4.splat(droppedMask >> 1));
    return v128.and(carried, i32x4.splat(~droppedMask));
  }
  // The anchor is a float32 whose spacing is the format's at this size, so adding it rounds.
  const inRange = i32x4.min_s(i32x4.max_s(size, smallestNormal), largest);
  const binade = i32x4.shl(i32x4.shr_u(inRange, 23), 23);
  const anchor = i32x4.add(binade, i32x4.splat(dropped << 23));
  return f32x4.sub(f32x4.add(size, anchor), anchor);
}

/** Whether the format has float32's exponents, and so only drops bits. */
function isWide(): bool {
  return minNormal === f32.MIN_NORMAL_VALUE;
}

export function quantize(runs: i32, length: i32): void {
  for (let run = 0; run < runs; run++) {
    const scale = f32x4.splat(load<f32>(SCALES + run * 4));
    // A run's last vector may spill into the next run, which then overwrites it.
    for (let i = run * length, end = i + length; i < end; i += 4) {
      const scaled = f32x4.mul(v128.load(VALUES + i * 4), scale);
      const size = v128.and(scaled, i32x4.splat(MAGNITUDE));
      const rounded = inline.always(
        round(size, droppedBits, f32x4.splat(minNormal), f32x4.splat(limit), isWide()),
      );
      const isOver = i32x4.gt_s(rounded, f32x4.splat(limit));
      const kept = v128.bitselect(f32x4.splat(pastLimit), rounded, isOver);
      const signed = v128.or(kept, v128.xor(scaled, size));
      v128.store(QUANTIZED + i * 4, v128.bitselect(signed, scaled, f32x4.eq(scaled, scaled)));
    }
  }
}

export function measure(runs: i32, length: i32): void {
  // Two copies of the loop, so that neither holds the other's constants.
  if (isWide()) inline.always(measureRuns(runs, length, true));
  else inline.always(measureRuns(runs, length, false));
}

/** Needs finite values, and always saturates. Rounding is symmetric, so signs are dropped. */
function measureRuns(runs: i32, length: i32, wide: bool): void {
  const dropped = droppedBits;
  const smallestNormal = f32x4.splat(minNormal);
  const largest = f32x4.splat(limit);
  const magnitude = i32x4.splat(MAGNITUDE);
  const zero = i32x4.splat(0);
  let noise = zero;
  let worst = zero;
  let flushed = zero;
  let saturated = zero;
  let minScale = f32.POSITIVE_INFINITY;
  let maxScale: f32 = 0;
  for (let run = 0; run < runs; run++) {
    const multiplier = load<f32>(SCALES + run * 4);
    const scale = f32x4.splat(multiplier);
    let seen = zero;
    for (let at = VALUES + run * length * 4, end = at + length * 4; at < end; at += 16) {
      let x = v128.load(at);
      if (at + 16 > end) x = inline.always(loadBefore(at, end));
      x = v128.and(x, magnitude);
      const rounded = inline.always(
        round(f32x4.mul(x, scale), dropped, smallestNormal, largest, wide),
      );
      const restored = f32x4.div(i32x4.min_s(rounded, largest), scale);
      const error = v128.and(f32x4.sub(restored, x), magnitude);
      noise = f64x2.add(noise, inline.always(squares(error)));
      worst = i32x4.max_s(worst, error);
      flushed = i32x4.sub(flushed, v128.and(i32x4.eq(rounded, zero), i32x4.gt_s(x, zero)));
      saturated = i32x4.sub(saturated, i32x4.gt_s(rounded, largest));
      seen = v128.or(seen, x);
    }
    if (v128.any_true(seen)) {
      minScale = min(minScale, multiplier);
      maxScale = max(maxScale, multiplier);
    }
  }
  setResult(0, sumOfPair(noise));
  setResult(1, largestMagnitude(worst));
  setResult(2, sumOfCounts(flushed));
  setResult(3, sumOfCounts(saturated));
  setResult(4, minScale);
  setResult(5, maxScale);
}
