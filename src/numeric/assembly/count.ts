// Works on the 16-bit codes in RAW, without widening them.
import { PEAKS, RAW } from "./memory";

export const COUNT_TABLES: i32 = 48;
/** Tables of one uint32 for each code. Pages that are never touched take no memory. */
export const COUNTS: usize = memory.data(COUNT_TABLES * 65536 * 4, 16);

function bump(table: usize, code: u32): void {
  const at = table + (code << 2);
  store<u32>(at, load<u32>(at) + 1);
}

export function countCodes(first: i32, count: i32, tableIndex: i32): void {
  const table = COUNTS + tableIndex * 65536 * 4;
  let at = RAW + first * 2;
  const end = at + count * 2;
  for (; at + 16 <= end; at += 16) {
    inline.always(bump(table, load<u16>(at, 0)));
    inline.always(bump(table, load<u16>(at, 2)));
    inline.always(bump(table, load<u16>(at, 4)));
    inline.always(bump(table, load<u16>(at, 6)));
    inline.always(bump(table, load<u16>(at, 8)));
    inline.always(bump(table, load<u16>(at, 10)));
    inline.always(bump(table, load<u16>(at, 12)));
    inline.always(bump(table, load<u16>(at, 14)));
  }
  for (; at < end; at += 2) inline.always(bump(table, load<u16>(at)));
}

/** Each row's largest code under `limit`, signs dropped, as a uint32 in PEAKS. */
export function largestCodes(rows: i32, columns: i32, limit: i32): void {
  const magnitude = i16x8.splat(0x7fff);
  // Adding this makes the codes from `limit` on negative, so that they lose every comparison.
  const shift = 0x8000 - limit;
  const shifts = i16x8.splat(<i16>shift);
  for (let row = 0; row < rows; row++) {
    let at = RAW + row * columns * 2;
    const end = at + columns * 2;
    let lanes = shifts;
    for (; at + 32 <= end; at += 32) {
      const first = i16x8.add(v128.and(v128.load(at), magnitude), shifts);
      const second = i16x8.add(v128.and(v128.load(at, 16), magnitude), shifts);
      lanes = i16x8.max_s(lanes, i16x8.max_s(first, second));
    }
    lanes = i16x8.max_s(lanes, i32x4.shuffle(lanes, lanes, 2, 3, 0, 1));
    lanes = i16x8.max_s(lanes, i32x4.shuffle(lanes, lanes, 1, 0, 1, 0));
    let largest = max<i32>(i16x8.extract_lane_s(lanes, 0), i16x8.extract_lane_s(lanes, 1)) - shift;
    for (; at < end; at += 2) {
      const code = <i32>load<u16>(at) & 0x7fff;
      if (code < limit) largest = max(largest, code);
    }
    store<u32>(PEAKS + row * 4, largest);
  }
}
