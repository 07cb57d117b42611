import {
  highPair,
  INFINITY_BITS,
  largestMagnitude,
  loadBefore,
  lowPair,
  MAGNITUDE,
  squares,
  sumOfCounts,
  sumOfPair,
} from "./lanes";
import { BINADES, PEAKS, RAW, setResult, VALUES } from "./memory";

export function summarize(count: i32): void {
  const end = VALUES + count * 4;
  // Zeros past the end add nothing, so the loop needs no tail.
  v128.store(end, i32x4.splat(0));
  const one = i32x4.splat(1);
  const infinity = i32x4.splat(INFINITY_BITS);
  const zero = i32x4.splat(0);
  let nan = zero;
  let finite = zero;
  let zeros = zero;
  let largest = zero;
  let belowSmallest = i32x4.splat(-1);
  let sum = zero;
  let energy = zero;
  for (let at = VALUES; at < end; at += 16) {
    const x = v128.load(at);
    const size = v128.and(x, i32x4.splat(MAGNITUDE));
    const finiteLanes = i32x4.gt_s(infinity, size);
    const kept = v128.and(x, finiteLanes);
    // A true lane is -1, so subtracting counts it.
    nan = i32x4.sub(nan, i32x4.gt_s(size, infinity));
    finite = i32x4.sub(finite, finiteLanes);
    zeros = i32x4.sub(zeros, i32x4.eq(size, zero));
    largest = i32x4.max_s(largest, v128.and(size, finiteLanes));
    // Zero wraps around to the top, and so is never the smallest.
    belowSmallest = i32x4.min_u(belowSmallest, i32x4.sub(size, one));
    sum = f64x2.add(sum, f64x2.add(lowPair(kept), highPair(kept)));
    energy = f64x2.add(energy, inline.always(squares(kept)));
  }
  const padding = -count & 3;
  const pairs = i32x4.min_u(belowSmallest, i32x4.shuffle(belowSmallest, zero, 2, 3, 0, 1));
  const below = min(<u32>i32x4.extract_lane(pairs, 0), <u32>i32x4.extract_lane(pairs, 1));
  setResult(0, sumOfCounts(nan));
  setResult(1, count + padding - sumOfCounts(finite) - sumOfCounts(nan));
  setResult(2, sumOfCounts(zeros) - padding);
  setResult(3, largestMagnitude(largest));
  setResult(4, reinterpret<f32>(min(below, <u32>INFINITY_BITS - 1) + 1));
  setResult(5, sumOfPair(sum));
  setResult(6, sumOfPair(energy));
}

/**
 * `summarize` for bf16 codes in RAW, eight at a time and with no pass to widen them. It writes
 * zeros, absmax, absmin and sum, which hold only if that absmax is finite.
 */
export function summarizeBfloat16(count: i32): void {
  const end = RAW + count * 2;
  const zero = i32x4.splat(0);
  v128.store(end, zero);
  const magnitude = i16x8.splat(0x7fff);
  const one = i16x8.splat(1);
  const highHalf = i32x4.splat(0xffff0000);
  let zeros = zero;
  let largest = zero;
  let belowSmallest = i32x4.splat(-1);
  // Four sums, so that no addition waits for the one before it.
  let a = zero;
  let b = zero;
  let c = zero;
  let d = zero;
  for (let at = RAW; at < end; at += 16) {
    const codes = v128.load(at);
    const size = v128.and(codes, magnitude);
    zeros = i16x8.sub(zeros, i16x8.eq(size, zero));
    largest = i16x8.max_s(largest, size);
    belowSmallest = i16x8.min_u(belowSmallest, i16x8.sub(size, one));
    const even = i32x4.shl(codes, 16);
    const odd = v128.and(codes, highHalf);
    a = f64x2.add(a, lowPair(even));
    b = f64x2.add(b, highPair(even));
    c = f64x2.add(c, lowPair(odd));
    d = f64x2.add(d, highPair(odd));
  }
  v128.store(PEAKS, largest);
  v128.store(PEAKS, belowSmallest, 16);
  let top: u32 = 0;
  let below: u32 = 0x7f7f;
  for (let lane = 0; lane < 16; lane += 2) {
    top = max(top, <u32>load<u16>(PEAKS + lane));
    below = min(below, <u32>load<u16>(PEAKS + lane, 16));
  }
  setResult(0, sumOfCounts(i32x4.extadd_pairwise_i16x8_u(zeros)) - (-count & 7));
  setResult(1, reinterpret<f32>(top << 16));
  setResult(2, reinterpret<f32>((below + 1) << 16));
  setResult(3, sumOfPair(f64x2.add(f64x2.add(a, b), f64x2.add(c, d))));
}

/** Counts by float64 exponent field, in which float32's subnormals have binades of their own. */
export function countBinades(count: i32): void {
  memory.fill(BINADES, 0, 2048 * 4);
  for (let i = 0; i < count; i++) {
    const bits = reinterpret<u64>(<f64>load<f32>(VALUES + i * 4));
    const bin = BINADES + (<i32>(bits >> 52) & 2047) * 4;
    store<u32>(bin, load<u32>(bin) + 1);
  }
}

export function dropNonFinite(count: i32): void {
  for (let at = VALUES, end = VALUES + count * 4; at < end; at += 16) {
    const x = v128.load(at);
    const size = v128.and(x, i32x4.splat(MAGNITUDE));
    v128.store(at, v128.and(x, i32x4.lt_s(size, i32x4.splat(INFINITY_BITS))));
  }
}

export function absmax(runs: i32, length: i32): void {
  const magnitude = i32x4.splat(MAGNITUDE);
  for (let run = 0; run < runs; run++) {
    let at = VALUES + run * length * 4;
    const end = at + length * 4;
    let largest = i32x4.splat(0);
    for (; at + 16 <= end; at += 16) {
      largest = i32x4.max_s(largest, v128.and(v128.load(at), magnitude));
    }
    largest = i32x4.max_s(largest, v128.and(inline.always(loadBefore(at, end)), magnitude));
    store<f32>(PEAKS + run * 4, largestMagnitude(largest));
  }
}
