// Magnitudes of VALUES, taken as `rows` rows of `columns` values. As in torch, NaN beats Inf.
import { highPair, largestMagnitude, loadBefore, lowPair, MAGNITUDE, sumOfPair } from "./lanes";
import { PEAKS, VALUES } from "./memory";

/** The largest in each run of `width` values. A row's last run may be shorter. */
export function runPeaks(rows: i32, columns: i32, width: i32): void {
  const magnitude = i32x4.splat(MAGNITUDE);
  let peak = PEAKS;
  for (let row = 0; row < rows; row++) {
    const rowEnd = VALUES + (row + 1) * columns * 4;
    for (let start = rowEnd - columns * 4; start < rowEnd; start += width * 4, peak += 4) {
      const end = min(start + width * 4, rowEnd);
      let largest = i32x4.splat(0);
      let at = start;
      for (; at + 16 <= end; at += 16) {
        largest = i32x4.max_s(largest, v128.and(v128.load(at), magnitude));
      }
      if (at < end) {
        largest = i32x4.max_s(largest, v128.and(inline.always(loadBefore(at, end)), magnitude));
      }
      store<f32>(peak, inline.always(largestMagnitude(largest)));
    }
  }
}

/** The largest in each column, over the rows from `from` up to `to`. */
export function columnPeaks(from: i32, to: i32, columns: i32): void {
  const magnitude = i32x4.splat(MAGNITUDE);
  memory.fill(PEAKS, 0, columns * 4);
  for (let row = from; row < to; row++) {
    const values = VALUES + row * columns * 4;
    for (let i = 0; i < columns * 4; i += 16) {
      const size = v128.and(v128.load(values + i), magnitude);
      v128.store(PEAKS + i, i32x4.max_s(v128.load(PEAKS + i), size));
    }
  }
}

export function sumMagnitudes(count: i32): f64 {
  const end = VALUES + count * 4;
  v128.store(end, i32x4.splat(0));
  let sum = i32x4.splat(0);
  for (let at = VALUES; at < end; at += 16) {
    const size = v128.and(v128.load(at), i32x4.splat(MAGNITUDE));
    sum = f64x2.add(sum, f64x2.add(lowPair(size), highPair(size)));
  }
  return sumOfPair(sum);
}
