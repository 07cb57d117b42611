import { DTYPES, type Dtype } from "./dtypes";
import { Kernels } from "./kernels";
import { elementCount, type Progress, readElements, type Tensor } from "./tensor";

const ARRAYS = {
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  float64: Float64Array,
};

export function fitsFloat64({ name }: Dtype): boolean {
  return Object.hasOwn(ARRAYS, name);
}

/** For a dtype that `fitsFloat64`. */
export function readWide(tensor: Tensor, start: number, count: number): Float64Array {
  const stored = new ARRAYS[tensor.dtype.name as keyof typeof ARRAYS](count);
  tensor.readInto(new Uint8Array(stored.buffer), start * stored.BYTES_PER_ELEMENT);
  return new Float64Array(stored);
}

/**
 * Fills `target`, of at most the kernels' capacity, with the values from index `start` on. All are
 * exact but 64-bit integers past 2^53, and complex numbers, which give their magnitude.
 */
export function readValues(kernels: Kernels, tensor: Tensor, start: number, target: Float64Array) {
  if (Kernels.loadsExactly(tensor.dtype)) {
    kernels.load(tensor, start, target.length);
    target.set(kernels.values);
  } else if (fitsFloat64(tensor.dtype)) {
    target.set(readWide(tensor, start, target.length));
  } else {
    const elements = readElements(tensor, start, target.length);
    target.set(elements.map((it) => (Array.isArray(it) ? Math.hypot(...it) : Number(it))));
  }
  return target;
}

/** Goes through a tensor's values in order. Each chunk's array is used again for the next. */
export function* chunksOf(kernels: Kernels, tensor: Tensor, progress: Progress = () => {}) {
  const total = elementCount(tensor.shape);
  const buffer = new Float64Array(Math.min(kernels.capacity, total));
  for (let start = 0; start < total; start += buffer.length) {
    const values = readValues(kernels, tensor, start, buffer.subarray(0, total - start));
    yield { start, values };
    progress((start + values.length) / total);
  }
}

/** As `chunksOf`, through two tensors of one size side by side. */
export function* pairedChunks(kernels: Kernels, a: Tensor, b: Tensor, progress?: Progress) {
  const buffer = new Float64Array(Math.min(kernels.capacity, elementCount(b.shape)));
  for (const { start, values } of chunksOf(kernels, a, progress)) {
    yield [values, readValues(kernels, b, start, buffer.subarray(0, values.length))] as const;
  }
}

/** `count` values from index `start`, which must begin a byte, as a tensor of their own. */
export function pieceOf(tensor: Tensor, start: number, count: number): Tensor {
  const skipped = (start * tensor.dtype.bits) / 8;
  return {
    ...tensor,
    shape: [count],
    readInto: (target, at) => tensor.readInto(target, skipped + at),
  };
}

/** A complex tensor's real and imaginary parts, side by side. Others stay as they are. */
export function asReal(tensor: Tensor): Tensor {
  const { kind, bits } = tensor.dtype;
  if (kind !== "complex") return tensor;
  const dtype = bits === 32 ? DTYPES.float16 : bits === 64 ? DTYPES.float32 : DTYPES.float64;
  return { ...tensor, dtype, shape: [...tensor.shape, 2] };
}
