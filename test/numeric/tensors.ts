import { join } from "node:path";
import { memorySource } from "../../src/checkpoint/source";
import { loadKernels } from "../../src/node/tensors/kernels";
import { DTYPES, type Dtype } from "../../src/numeric/dtypes";
import { elementCount, readElements, type Tensor } from "../../src/numeric/tensor";
import { root } from "../paths";

export const kernels = loadKernels(join(root, "dist"));

export const noProgress = () => {};

export function tensorOf(dtype: Dtype, data: ArrayBufferView, shape?: number[]): Tensor {
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  const { readInto } = memorySource("t", bytes);
  return { name: "t", dtype, shape: shape ?? [(bytes.length * 8) / dtype.bits], readInto };
}

export function floats(values: ArrayLike<number>, shape?: number[]): Tensor {
  return tensorOf(DTYPES.float32, Float32Array.from(values), shape);
}

export function valuesOf(tensor: Tensor): number[] {
  return readElements(tensor, 0, elementCount(tensor.shape)).map(Number);
}

/** Quicker than a deep comparison of long arrays, and it tells -0 from 0. */
export function differences(actual: ArrayLike<number>, expected: ArrayLike<number>) {
  const found = [];
  for (let index = 0; index < Math.max(actual.length, expected.length); index++) {
    if (Object.is(actual[index], expected[index])) continue;
    if (found.push({ index, actual: actual[index], expected: expected[index] }) === 5) break;
  }
  return found;
}
