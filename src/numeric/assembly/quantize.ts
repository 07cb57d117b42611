// VALUES is `rows` rows of `columns` values, each cut into runs of `width`; a row's last run may
// be shorter. Run i is multiplied by SCALES[i], rounded, and read back by dividing by SCALES[i]
// or multiplying by INVERSES[i]. Rounding is symmetric, so it works on magnitudes.
import {
  highPair,
  largestMagnitude,
  loadBefore,
  lowPair,
  MAGNITUDE,
  sumOfCounts,
  sumOfPair,
} from "./lanes";
import { CAPACITY, QUANTIZED, SCALES, setResult, VALUES } from "./memory";
import { deepSpeed, nearest, nearestWide, stochastic, uniforms } from "./round";

export const INVERSES: usize = memory.data(CAPACITY * 4 + 64, 16);
export const RESTORED: usize = memory.data(CAPACITY * 4 + 64, 16);

// The first three are in the order of ROUNDINGS in `../quantizer.ts`.
const NEAREST: i32 = 0;
const STOCHASTIC: i32 = 1;
const DEEPSPEED: i32 = 2;
const NEAREST_WIDE: i32 = 3;

const BFLOAT16_DROPS: i32 = 16;

let droppedBits: i32 = 0;
let minNormal: f32 = 0;
let limit: f32 = 0;
let pastLimit: f32 = 0;
let rounding: i32 = NEAREST;
let seed: i32 = 0;
let firstIndex: i32 = 0;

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

/** Comes after `setFormat`. `start` is the index of the first value within its tensor. */
export function setRounding(mode: i32, randomSeed: i32, start: i32): void {
  rounding = mode === NEAREST && minNormal === f32.MIN_NORMAL_VALUE ? NEAREST_WIDE : mode;
  seed = randomSeed;
  firstIndex = start;
}

/** Rounds the magnitudes `size`, which came from the values at `at`. */
function round(size: v128, at: usize, mode: i32, dropped: i32, least: v128, most: v128): v128 {
  if (mode === NEAREST) return inline.always(nearest(size, dropped, least, most));
  if (mode === NEAREST_WIDE) return inline.always(nearestWide(size, dropped));
  const index = <i32>((at - VALUES) >> 2);
  if (mode === STOCHASTIC) {
    const uniform = inline.always(uniforms(seed, firstIndex + index));
    return inline.always(stochastic(size, uniform, dropped, least, most));
  }
  const rounded = inline.always(deepSpeed(size, dropped, least));
  if (dropped !== BFLOAT16_DROPS) return rounded;
  // At 12 bits, a zero's code spills two bits into the next code of the same eight.
  const followsZero = f32x4.eq(v128.load(at - 4), f32x4.splat(0));
  const spill = i32x4.replace_lane(i32x4.splat(0xc0000), 0, index & 7 ? 0xc0000 : 0);
  return v128.or(rounded, v128.and(followsZero, spill));
}

function restore(rounded: v128, factor: v128, mode: i32, divides: bool): v128 {
  if (divides) return f32x4.div(rounded, factor);
  const restored = f32x4.mul(rounded, factor);
  return mode === DEEPSPEED ? inline.always(nearestWide(restored, BFLOAT16_DROPS)) : restored;
}

/** Writes QUANTIZED and RESTORED. */
export function quantize(rows: i32, columns: i32, width: i32, divides: bool): void {
  const factors = divides ? SCALES : INVERSES;
  const least = f32x4.splat(minNormal);
  const most = f32x4.splat(limit);
  let run = 0;
  for (let row = 0; row < rows; row++) {
    const rowEnd = (row + 1) * columns * 4;
    for (let start = row * columns * 4; start < rowEnd; start += width * 4, run += 4) {
      const scale = v128.load32_splat(SCALES + run);
      const factor = v128.load32_splat(factors + run);
      // A run's last vector may spill into the next run, which then overwrites it.
      for (let i = start, end = min(start + width * 4, rowEnd); i < end; i += 16) {
        const scaled = f32x4.mul(v128.load(VALUES + i), scale);
        const size = v128.and(scaled, i32x4.splat(MAGNITUDE));
        const sign = v128.xor(scaled, size);
        const rounded = inline.always(round(size, VALUES + i, rounding, droppedBits, least, most));
        const kept = v128.bitselect(f32x4.splat(pastLimit), rounded, i32x4.gt_s(rounded, most));
        const code = v128.bitselect(kept, size, f32x4.eq(size, size));
        const restored = inline.always(restore(code, factor, rounding, divides));
        v128.store(QUANTIZED + i, v128.or(code, sign));
        v128.store(RESTORED + i, v128.or(restored, sign));
      }
    }
  }
}

export function measure(rows: i32, columns: i32, width: i32, divides: bool): void {
  // The common cases get copies of the loop, free of the others' branches and constants.
  const isPlain = width % 4 === 0 && columns % 4 === 0;
  if (isPlain && rounding === NEAREST && divides) {
    inline.always(measureRuns(rows, columns, width, NEAREST, true, true));
  } else if (isPlain && rounding === NEAREST) {
    inline.always(measureRuns(rows, columns, width, NEAREST, false, true));
  } else if (isPlain && rounding === DEEPSPEED) {
    inline.always(measureRuns(rows, columns, width, DEEPSPEED, false, true));
  } else {
    inline.always(measureRuns(rows, columns, width, rounding, divides, false));
  }
}

/** Needs finite values, and always saturates. */
function measureRuns(
  rows: i32,
  columns: i32,
  width: i32,
  mode: i32,
  divides: bool,
  isPlain: bool,
): void {
  const factors = divides ? SCALES : INVERSES;
  // With a scale for every value, a whole row is one run whose scales are read as vectors.
  const scalesVary = !isPlain && width === 1;
  const runBytes = (scalesVary ? columns : width) * 4;
  const dropped = droppedBits;
  const least = f32x4.splat(minNormal);
  const most = f32x4.splat(limit);
  const magnitude = i32x4.splat(MAGNITUDE);
  const zero = i32x4.splat(0);
  let noise = zero;
  let drift = zero;
  let worst = zero;
  let zeros = zero;
  let saturated = zero;
  let padding = 0;
  let run = 0;
  for (let row = 0; row < rows; row++) {
    const rowEnd = VALUES + (row + 1) * columns * 4;
    for (let start = rowEnd - columns * 4; start < rowEnd; start += runBytes, run += 4) {
      let scale = v128.load32_splat(SCALES + run);
      let factor = v128.load32_splat(factors + run);
      for (let at = start, end = min(start + runBytes, rowEnd); at < end; at += 16) {
        let x = v128.and(v128.load(at), magnitude);
        if (scalesVary) {
          scale = v128.load(SCALES + (at - VALUES));
          factor = v128.load(factors + (at - VALUES));
        }
        if (!isPlain && at + 16 > end) {
          // Lanes past the end hold zeros, scaled as the first lane is.
          const inside = i32x4.lt_s(i32x4(0, 4, 8, 12), i32x4.splat(<i32>(end - at)));
          x = v128.and(inline.always(loadBefore(at, end)), magnitude);
          scale = v128.bitselect(scale, i32x4.shuffle(scale, scale, 0, 0, 0, 0), inside);
          factor = v128.bitselect(factor, i32x4.shuffle(factor, factor, 0, 0, 0, 0), inside);
          padding += <i32>(at + 16 - end) >> 2;
        }
        const rounded = inline.always(round(f32x4.mul(x, scale), at, mode, dropped, least, most));
        const restored = inline.always(restore(i32x4.min_s(rounded, most), factor, mode, divides));
        const error = f32x4.sub(restored, x);
        // In float64 no float32's square overflows or vanishes.
        const low = lowPair(error);
        const high = highPair(error);
        noise = f64x2.add(noise, f64x2.add(f64x2.mul(low, low), f64x2.mul(high, high)));
        drift = f64x2.add(drift, f64x2.add(low, high));
        worst = i32x4.max_s(worst, v128.and(error, magnitude));
        zeros = i32x4.sub(zeros, i32x4.eq(rounded, zero));
        saturated = i32x4.sub(saturated, i32x4.gt_s(rounded, most));
      }
    }
  }
  setResult(0, sumOfPair(noise));
  setResult(1, sumOfPair(drift));
  setResult(2, largestMagnitude(worst));
  setResult(3, sumOfCounts(zeros) - padding);
  setResult(4, sumOfCounts(saturated));
}
