// What the editor draws of one tensor.
import { FORMATS } from "../numeric/formats";
import type { Kernels } from "../numeric/kernels";
import {
  byteSpan,
  elementCount,
  type Progress,
  readElements,
  stage,
  type Tensor,
} from "../numeric/tensor";
import { chunksOf } from "../numeric/values";

/** A tensor as a matrix. A vector is folded, so its last row may be short. */
export interface Matrix {
  rows: number;
  columns: number;
}

export const GRID: Matrix = { rows: 8, columns: 6 };

export function matrixOf(shape: readonly number[]): Matrix {
  const count = elementCount(shape);
  const columns = Math.max(
    1,
    shape.length >= 2 ? (shape.at(-1) as number) : Math.min(count, GRID.columns),
  );
  return { rows: Math.ceil(count / columns), columns };
}

export interface Picture {
  shape: readonly number[];
  /** Row-major indices, or -1. */
  firstNan: number;
  firstInf: number;
  /** Equal bins over the finite values. No counts if there are none. */
  histogram: { min: number; max: number; counts: number[] };
  /** Each cell's largest magnitude, in which NaN beats Inf. -1 past a vector's end. */
  heat: Matrix & { cells: number[] };
}

const BINS = 61;
const MAX_HEAT_SIDE = 96;

export function pictureOf(kernels: Kernels, tensor: Tensor, progress: Progress): Picture {
  const { rows, columns } = matrixOf(tensor.shape);
  const heat = { rows: Math.min(rows, MAX_HEAT_SIDE), columns: Math.min(columns, MAX_HEAT_SIDE) };
  const cells = new Float64Array(heat.rows * heat.columns).fill(-1);
  let [min, max, firstNan, firstInf] = [Infinity, -Infinity, -1, -1];
  for (const { start, values } of chunksOf(kernels, tensor, stage(progress, 0, 0.6))) {
    for (let i = 0; i < values.length; ) {
      const [row, column] = [Math.floor((start + i) / columns), (start + i) % columns];
      const x = Math.floor((column * heat.columns) / columns);
      const cell = Math.floor((row * heat.rows) / rows) * heat.columns + x;
      const end = Math.min(
        values.length,
        i + Math.ceil(((x + 1) * columns) / heat.columns) - column,
      );
      let peak = cells[cell] as number;
      for (; i < end; i++) {
        const value = values[i] as number;
        peak = Math.max(peak, Math.abs(value));
        if (Number.isFinite(value)) {
          if (value < min) min = value;
          if (value > max) max = value;
        } else if (Number.isNaN(value)) {
          if (firstNan < 0) firstNan = start + i;
        } else if (firstInf < 0) firstInf = start + i;
      }
      cells[cell] = peak;
    }
  }
  const counts = min <= max ? binned(kernels, tensor, min, max, stage(progress, 0.6, 1)) : [];
  return {
    shape: tensor.shape,
    firstNan,
    firstInf,
    histogram: { min, max, counts },
    heat: { ...heat, cells: [...cells] },
  };
}

function binned(kernels: Kernels, tensor: Tensor, min: number, max: number, progress: Progress) {
  // Halved first, so that the widest range of float64 does not overflow.
  const halfRange = max / 2 - min / 2;
  const counts = new Float64Array(halfRange > 0 ? BINS : 1);
  for (const { values } of chunksOf(kernels, tensor, progress)) {
    for (const value of values) {
      if (!Number.isFinite(value)) continue;
      const bin = Math.min(
        counts.length - 1,
        Math.floor(((value / 2 - min / 2) / (halfRange || 1)) * BINS),
      );
      counts[bin] = (counts[bin] as number) + 1;
    }
  }
  return [...counts];
}

export interface Cell {
  index: number;
  /** The stored value, with every digit. */
  stored: string;
  /** After its scales, or else the stored value as near as a number comes. */
  value: number;
  /** Sign, exponent and mantissa, or one field for what is no float. */
  bits: string[];
}

export interface Cells {
  shape: readonly number[];
  /** Of the first cell. */
  row: number;
  column: number;
  rows: Cell[][];
}

/** The page of the grid that holds `index`. */
export function cellsAround(stored: Tensor, real: Tensor, index: number): Cells {
  const { shape } = stored;
  const count = elementCount(shape);
  const { rows, columns } = matrixOf(shape);
  const at = Math.max(0, Math.min(index, count - 1));
  const row = Math.floor(at / columns / GRID.rows) * GRID.rows;
  const column = Math.floor((at % columns) / GRID.columns) * GRID.columns;
  const lines = Array.from({ length: Math.min(GRID.rows, rows - row) }, (_, line) => {
    const start = (row + line) * columns + column;
    const width = Math.min(GRID.columns, columns - column);
    const reals = readElements(real, start, width);
    return readElements(stored, start, width).map((element, offset): Cell => {
      const value = reals[offset] ?? NaN;
      return {
        index: start + offset,
        stored: Array.isArray(element)
          ? `(${element.join(", ")})`
          : Object.is(element, -0)
            ? "-0"
            : String(element),
        value: Array.isArray(value) ? Math.hypot(...value) : Number(value),
        bits: bitsOf(stored, start + offset),
      };
    });
  });
  return { shape, row, column, rows: lines };
}

function bitsOf({ dtype, readInto }: Tensor, index: number): string[] {
  const { offset, length, firstBit } = byteSpan(dtype, index, 1);
  const bytes = new Uint8Array(length);
  readInto(bytes, offset);
  const all = [...bytes]
    .reverse()
    .map((byte) => byte.toString(2).padStart(8, "0"))
    .join("");
  const bits = all.slice(all.length - firstBit - dtype.bits, all.length - firstBit);
  const mantissa =
    dtype.name === "float64" ? 52 : FORMATS.find(({ name }) => name === dtype.name)?.mantissaBits;
  return mantissa ? [bits.slice(0, 1), bits.slice(1, -mantissa), bits.slice(-mantissa)] : [bits];
}
