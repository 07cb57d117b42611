import { DTYPES, type Dtype } from "./dtypes";
import type { Tensor } from "./tensor";

type Constant = "RAW" | "PEAKS" | "COUNTS" | "COUNT_TABLES" | "CAPACITY";

export interface CodeCounterExports extends Record<Constant, { value: number }> {
  memory: { buffer: ArrayBuffer };
  countCodes(first: number, count: number, table: number): void;
  largestCodes(rows: number, columns: number, limit: number): void;
}

export const CODES = 2 ** 16;

const INFINITY_CODES = new Map<Dtype, number>([
  [DTYPES.bfloat16, 0x7f80],
  [DTYPES.float16, 0x7c00],
]);

/** Counts how often each code of a 16-bit float occurs, into any of several tables. */
export class CodeCounter {
  /** The most codes that `load` takes. */
  readonly capacity: number;
  readonly tableCount: number;

  constructor(private readonly wasm: CodeCounterExports) {
    this.capacity = wasm.CAPACITY.value * 4;
    this.tableCount = wasm.COUNT_TABLES.value;
  }

  static counts(dtype: Dtype): boolean {
    return INFINITY_CODES.has(dtype);
  }

  load(tensor: Tensor, start: number, count: number): void {
    const { memory, RAW } = this.wasm;
    tensor.readInto(new Uint8Array(memory.buffer, RAW.value, count * 2), start * 2);
  }

  /** The code of the largest finite magnitude in each loaded row. */
  largestCodes(dtype: Dtype, rows: number, columns: number): Uint32Array {
    this.wasm.largestCodes(rows, columns, INFINITY_CODES.get(dtype) as number);
    return new Uint32Array(this.wasm.memory.buffer, this.wasm.PEAKS.value, rows);
  }

  /** Adds `count` loaded codes, from `first` on, to a table. */
  count(first: number, count: number, table: number): void {
    this.wasm.countCodes(first, count, table);
  }

  /** A view, by code. The caller clears it before use. */
  table(index: number): Uint32Array {
    const { memory, COUNTS } = this.wasm;
    return new Uint32Array(memory.buffer, COUNTS.value + index * CODES * 4, CODES);
  }
}
