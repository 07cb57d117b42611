import type { Matrix } from "./matrix";

type Constant = "LEFT" | "RIGHT" | "PRODUCT" | "PANEL_LINES" | "PANEL_DEPTH";

export interface MultiplierExports extends Record<Constant, { value: number }> {
  memory: { buffer: ArrayBuffer };
  multiply(leftLines: number, rightLines: number, depth: number): void;
}

/** Matrix products: float32 within a panel of 512 terms, and float64 across panels. */
export class Multiplier {
  private readonly lines: number;
  private readonly depth: number;

  constructor(private readonly wasm: MultiplierExports) {
    this.lines = wasm.PANEL_LINES.value;
    this.depth = wasm.PANEL_DEPTH.value;
  }

  /** `left` times the transpose of `right`, row-major. Their rows are equally long. */
  multiply(left: Matrix, right: Matrix): Float64Array {
    const { wasm, lines } = this;
    const product = new Float64Array(left.rows * right.rows);
    const panel = new Float32Array(wasm.memory.buffer, wasm.PRODUCT.value, lines * lines);
    for (let k = 0; k < left.columns; k += this.depth) {
      const depth = Math.min(this.depth, left.columns - k);
      for (let i = 0; i < left.rows; i += lines) {
        const height = this.fill("LEFT", left, i, k, depth);
        for (let j = 0; j < right.rows; j += lines) {
          const width = this.fill("RIGHT", right, j, k, depth);
          wasm.multiply(height, width, Math.ceil(depth / 4) * 4);
          for (let row = 0; row < height; row++) {
            const to = (i + row) * right.rows + j;
            for (let at = 0; at < width; at++) {
              product[to + at] = (product[to + at] as number) + (panel[row * lines + at] as number);
            }
          }
        }
      }
    }
    return product;
  }

  /** Copies a panel in, padded with zeros to whole vectors, and returns its number of lines. */
  private fill(buffer: Constant, matrix: Matrix, row: number, column: number, depth: number) {
    const { wasm } = this;
    const panel = new Float32Array(wasm.memory.buffer, wasm[buffer].value, this.lines * this.depth);
    const count = Math.min(this.lines, matrix.rows - row);
    for (let line = 0; line < count; line++) {
      const [from, to] = [(row + line) * matrix.columns + column, line * this.depth];
      panel.set(matrix.values.subarray(from, from + depth), to);
      if (depth % 4 > 0) panel.fill(0, to + depth, to + Math.ceil(depth / 4) * 4);
    }
    return count;
  }
}
