// PRODUCT = LEFT times RIGHT transposed, on one panel of each. Lines are PANEL_DEPTH apart.

export const PANEL_LINES: i32 = 128;
export const PANEL_DEPTH: i32 = 512;

const LINE: i32 = PANEL_DEPTH * 4;

export const LEFT: usize = memory.data(PANEL_LINES * LINE, 16);
export const RIGHT: usize = memory.data(PANEL_LINES * LINE, 16);
export const PRODUCT: usize = memory.data(PANEL_LINES * PANEL_LINES * 4, 16);

/** The sum of each vector's lanes, as the lanes of one vector. */
function sums(a: v128, b: v128, c: v128, d: v128): v128 {
  const ab = f32x4.add(f32x4.shuffle(a, b, 0, 4, 1, 5), f32x4.shuffle(a, b, 2, 6, 3, 7));
  const cd = f32x4.add(f32x4.shuffle(c, d, 0, 4, 1, 5), f32x4.shuffle(c, d, 2, 6, 3, 7));
  return f32x4.add(f32x4.shuffle(ab, cd, 0, 1, 4, 5), f32x4.shuffle(ab, cd, 2, 3, 6, 7));
}

/** `depth` is a multiple of 4. Two lines meet four at a time, which fills x64's registers. */
export function multiply(leftLines: i32, rightLines: i32, depth: i32): void {
  const zero = f32x4.splat(0);
  for (let j = 0; j < rightLines; j += 4) {
    for (let i = 0; i < leftLines; i += 2) {
      let a0 = zero;
      let a1 = zero;
      let a2 = zero;
      let a3 = zero;
      let b0 = zero;
      let b1 = zero;
      let b2 = zero;
      let b3 = zero;
      let right = RIGHT + j * LINE;
      for (let left = LEFT + i * LINE, end = left + depth * 4; left < end; left += 16) {
        const a = v128.load(left);
        const b = v128.load(left, LINE);
        let x = v128.load(right);
        a0 = f32x4.add(a0, f32x4.mul(a, x));
        b0 = f32x4.add(b0, f32x4.mul(b, x));
        x = v128.load(right, LINE);
        a1 = f32x4.add(a1, f32x4.mul(a, x));
        b1 = f32x4.add(b1, f32x4.mul(b, x));
        x = v128.load(right, 2 * LINE);
        a2 = f32x4.add(a2, f32x4.mul(a, x));
        b2 = f32x4.add(b2, f32x4.mul(b, x));
        x = v128.load(right, 3 * LINE);
        a3 = f32x4.add(a3, f32x4.mul(a, x));
        b3 = f32x4.add(b3, f32x4.mul(b, x));
        right += 16;
      }
      const at = PRODUCT + (i * PANEL_LINES + j) * 4;
      v128.store(at, inline.always(sums(a0, a1, a2, a3)));
      v128.store(at, inline.always(sums(b0, b1, b2, b3)), PANEL_LINES * 4);
    }
  }
}
