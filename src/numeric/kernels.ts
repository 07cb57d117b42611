import { CodeCounter, type CodeCounterExports } from "./code-counter";
import { DTYPES, type Dtype } from "./dtypes";
import { Multiplier, type MultiplierExports } from "./multiplier";
import { Quantizer, type QuantizerExports } from "./quantizer";
import { byteSpan, type Tensor } from "./tensor";

type Buffer = "RAW" | "VALUES" | "PEAKS" | "TABLE" | "BINADES" | "RESULTS";

/** What `assembly/index.ts` exports. */
export interface KernelExports
  extends Record<Buffer | "CAPACITY", { value: number }>,
    QuantizerExports,
    CodeCounterExports,
    MultiplierExports {
  memory: { buffer: ArrayBuffer };
  widenBfloat16(count: number): void;
  widenFloat16(count: number): void;
  widenFloat64(count: number): void;
  widenCodes(count: number, bits: number, firstBit: number): void;
  summarize(count: number): void;
  countBinades(count: number): void;
  dropNonFinite(count: number): void;
  absmax(runs: number, length: number): void;
}

/** Counts cover all values; the rest cover the finite ones. */
export interface Summary {
  nan: number;
  inf: number;
  zeros: number;
  absmax: number;
  /** The smallest magnitude above zero, or Infinity. */
  absmin: number;
  sum: number;
  /** The sum of squares. */
  energy: number;
}

/** The binades that a float32 can lie in. */
export const MIN_EXPONENT = -149;
export const MAX_EXPONENT = 127;

/**
 * The WASM SIMD kernels. They work on one chunk at a time, the float32 values last given to
 * `load`. Arrays that they return are views of their memory, valid until the next call.
 */
export class Kernels {
  /** The most values in a chunk. */
  readonly capacity: number;
  readonly quantizer: Quantizer;
  readonly counter: CodeCounter;
  readonly multiplier: Multiplier;
  private readonly results: Float64Array;
  private count = 0;
  private tableOf?: Dtype;

  constructor(private readonly wasm: KernelExports) {
    this.capacity = wasm.CAPACITY.value;
    this.quantizer = new Quantizer(wasm);
    this.counter = new CodeCounter(wasm);
    this.multiplier = new Multiplier(wasm);
    this.results = new Float64Array(wasm.memory.buffer, wasm.RESULTS.value, 8);
  }

  static loadsExactly(dtype: Dtype): boolean {
    return dtype.bits <= 8 || (dtype.kind === "float" && dtype.bits <= 32);
  }

  /** Takes the dtypes that load exactly, and float64, which it rounds. */
  load(tensor: Tensor, start: number, count: number): void {
    const { wasm } = this;
    const { dtype } = tensor;
    const { offset, length, firstBit } = byteSpan(dtype, start, count);
    const buffer = dtype === DTYPES.float32 ? wasm.VALUES : wasm.RAW;
    tensor.readInto(new Uint8Array(wasm.memory.buffer, buffer.value, length), offset);
    this.count = count;

    if (dtype === DTYPES.float32) return;
    if (dtype === DTYPES.bfloat16) wasm.widenBfloat16(count);
    else if (dtype === DTYPES.float16) wasm.widenFloat16(count);
    else if (dtype === DTYPES.float64) wasm.widenFloat64(count);
    else {
      this.fillTable(dtype);
      wasm.widenCodes(count, dtype.bits, firstBit);
    }
  }

  get values(): Float32Array {
    return this.floats("VALUES", this.count);
  }

  summarize(): Summary {
    this.wasm.summarize(this.count);
    return this.named("nan", "inf", "zeros", "absmax", "absmin", "sum", "energy");
  }

  /** Entry i counts the magnitudes in [2^e, 2^(e+1)), where e = MIN_EXPONENT + i. */
  countBinades(): Uint32Array {
    const { wasm } = this;
    wasm.countBinades(this.count);
    const byFloat64Field = new Uint32Array(wasm.memory.buffer, wasm.BINADES.value, 2048);
    return byFloat64Field.subarray(1023 + MIN_EXPONENT, 1023 + MAX_EXPONENT + 1);
  }

  /** Replaces NaN and Inf by zero, which adds nothing to any measure. */
  dropNonFinite(): void {
    this.wasm.dropNonFinite(this.count);
  }

  /** The largest magnitude in each run of `length` values. As in torch, NaN beats Inf. */
  absmax(length: number): Float32Array {
    const runs = this.count / length;
    this.wasm.absmax(runs, length);
    return this.floats("PEAKS", runs);
  }

  private fillTable(dtype: Dtype): void {
    if (this.tableOf === dtype) return;
    if (dtype.bits > 8) throw new Error(`The kernels cannot load ${dtype.name}.`);
    const table = this.floats("TABLE", 2 ** dtype.bits);
    const byte = new DataView(new ArrayBuffer(1));
    for (let code = 0; code < table.length; code++) {
      byte.setUint8(0, code);
      table[code] = Number(dtype.read(byte, 0));
    }
    this.tableOf = dtype;
  }

  private floats(buffer: Buffer, length: number): Float32Array {
    return new Float32Array(this.wasm.memory.buffer, this.wasm[buffer].value, length);
  }

  /** The last kernel's results, given their names in the order that it wrote them. */
  private named<Name extends string>(...names: Name[]): Record<Name, number> {
    const record = {} as Record<Name, number>;
    names.forEach((name, index) => {
      record[name] = this.results[index] as number;
    });
    return record;
  }
}
