import { DTYPES } from "./dtypes";
import type { Kernels } from "./kernels";
import { scan } from "./scan";
import { elementCount, rowLength, type Tensor } from "./tensor";

/** Row-major values in memory. */
export interface Matrix {
  rows: number;
  columns: number;
  values: Float32Array;
}

/** Leading dimensions are flattened into rows. */
export function readMatrix(kernels: Kernels, tensor: Tensor): Matrix {
  const values = new Float32Array(elementCount(tensor.shape));
  for (const { start } of scan(kernels, tensor, () => {})) values.set(kernels.values, start);
  const columns = rowLength(tensor);
  return { rows: values.length / columns, columns, values };
}

export function asTensor({ rows, columns, values }: Matrix, name = "matrix"): Tensor {
  const bytes = new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  return {
    name,
    dtype: DTYPES.float32,
    shape: [rows, columns],
    readInto: (target, offset) => target.set(bytes.subarray(offset, offset + target.length)),
  };
}

/** A view of the rows from `from` up to `to`. */
export function sliceRows({ columns, values }: Matrix, from: number, to: number): Matrix {
  return { rows: to - from, columns, values: values.subarray(from * columns, to * columns) };
}

export function pickRows({ columns, values }: Matrix, chosen: readonly number[]): Matrix {
  const picked = new Float32Array(chosen.length * columns);
  chosen.forEach((row, index) => {
    picked.set(values.subarray(row * columns, (row + 1) * columns), index * columns);
  });
  return { rows: chosen.length, columns, values: picked };
}

/** One cache line of the result is filled at a time. */
const ROWS_AT_ONCE = 16;

/** The chosen columns, each as a row of the result. */
export function pickColumns({ rows, columns, values }: Matrix, chosen: readonly number[]): Matrix {
  const picked = new Float32Array(chosen.length * rows);
  for (let first = 0; first < rows; first += ROWS_AT_ONCE) {
    const end = Math.min(first + ROWS_AT_ONCE, rows);
    for (let index = 0; index < chosen.length; index++) {
      const column = chosen[index] as number;
      for (let row = first; row < end; row++) {
        picked[index * rows + row] = values[row * columns + column] as number;
      }
    }
  }
  return { rows: chosen.length, columns: rows, values: picked };
}
