// Finds a checkpoint's quantized weights, and works out their real values.
import type { Kernels } from "../numeric/kernels";
import { elementCount, type Tensor } from "../numeric/tensor";
import { readValues } from "../numeric/values";
import type { Checkpoint, StoredTensor } from "./checkpoint";
import { bitsandbytes4Bit, bitsandbytesInt8 } from "./schemes/bitsandbytes";
import { mxBlocks, namedScales, torchQuantized } from "./schemes/named-scales";
import { packed } from "./schemes/packed";
import {
  computed,
  type Factor,
  type Lookup,
  type Quantized,
  type Scaled,
  type Scheme,
} from "./schemes/scheme";
import { torchao } from "./schemes/torchao";
import { rowMajorStrides } from "./views/blocks";

export type { Scaled };

/** The first that knows a tensor reads it. */
const SCHEMES: Scheme[] = [
  torchQuantized,
  torchao,
  bitsandbytesInt8,
  bitsandbytes4Bit,
  mxBlocks,
  namedScales,
  packed,
];

export function quantizedWeights(checkpoint: Checkpoint): Quantized[] {
  const { tensors } = checkpoint;
  // Every scheme stores something that is no wide float, and most checkpoints have nothing else.
  if (tensors.every(({ dtype }) => dtype.kind === "float" && dtype.bits > 8)) return [];
  const lookup = lookupIn(checkpoint);
  return tensors.flatMap((tensor) => {
    if (tensor.absent) return [];
    for (const scheme of SCHEMES) {
      const found = scheme(tensor, lookup);
      if (found) return found;
    }
    return [];
  });
}

/** By the name of the tensor that holds the codes. */
export function pairScales(checkpoint: Checkpoint): Map<string, Scaled> {
  return new Map(
    quantizedWeights(checkpoint).flatMap(({ stored, scaled }) =>
      scaled ? [[stored.name, scaled] as const] : [],
    ),
  );
}

function lookupIn(checkpoint: Checkpoint): Lookup {
  let byName: Map<string, StoredTensor> | undefined;
  let byParent: Map<string, StoredTensor[]> | undefined;
  return {
    checkpoint,
    find(...names) {
      byName ??= new Map(checkpoint.tensors.map((tensor) => [tensor.name, tensor]));
      return names.map((name) => byName?.get(name)).find((it) => it && !it.absent);
    },
    under(parent) {
      if (!byParent) {
        byParent = new Map();
        for (const tensor of checkpoint.tensors) {
          const key = tensor.name.slice(0, Math.max(0, tensor.name.lastIndexOf(".")));
          const siblings = byParent.get(key) ?? [];
          siblings.push(tensor);
          byParent.set(key, siblings);
        }
      }
      return byParent.get(parent) ?? [];
    },
  };
}

export function fits({ factors }: Scaled): boolean {
  return factors.every(({ block }) => block);
}

/** "× weight_scale ÷ weight_global_scale". */
export function describeScales({ factors }: Scaled): string {
  const signs = { subtract: "−", multiply: "×", divide: "÷" };
  const label = ({ tensor, operation }: Factor) =>
    tensor.name.replace(/.*\./, "") || (operation === "subtract" ? "its zero point" : "its scale");
  return factors.map((factor) => `${signs[factor.operation]} ${label(factor)}`).join(" ");
}

/** The real values of a pair that `fits`, as float32. */
export function dequantized(kernels: Kernels, { codes, factors }: Scaled): Tensor {
  const appliers = factors.map((factor) =>
    applier(kernels, factor.isFlat ? [elementCount(codes.shape)] : codes.shape, factor),
  );
  return computed(codes, (real, first) => {
    for (let done = 0; done < real.length; done += kernels.capacity) {
      const values = new Float64Array(Math.min(kernels.capacity, real.length - done));
      readValues(kernels, codes, first + done, values);
      for (const apply of appliers) apply(values, first + done);
      real.set(values, done);
    }
  });
}

function applier(
  kernels: Kernels,
  shape: readonly number[],
  { operation, tensor, block = [] }: Factor,
) {
  const strides = rowMajorStrides(shape);
  const gridStrides = rowMajorStrides(
    shape.map((size, axis) => Math.ceil(size / (block[axis] as number))),
  );
  const [columns = 1, width = 1] = [shape.at(-1), block.at(-1)];
  let window = new Float64Array();
  let windowStart = 0;

  function factorAt(index: number): number {
    let place = 0;
    shape.forEach((size, axis) => {
      const position = Math.floor(index / (strides[axis] as number)) % size;
      place += Math.floor(position / (block[axis] as number)) * (gridStrides[axis] as number);
    });
    if (place < windowStart || place >= windowStart + window.length) {
      windowStart = place - (place % kernels.capacity);
      window = new Float64Array(
        Math.min(kernels.capacity, elementCount(tensor.shape) - windowStart),
      );
      readValues(kernels, tensor, windowStart, window);
    }
    return window[place - windowStart] as number;
  }

  return (values: Float64Array, start: number) => {
    for (let i = 0; i < values.length; ) {
      const column = (start + i) % columns;
      const end = Math.min(values.length, i + width - (column % width), i + columns - column);
      for (const factor = factorAt(start + i); i < end; i++) {
        const value = values[i] as number;
        values[i] =
          operation === "multiply"
            ? value * factor
            : operation === "divide"
              ? value / factor
              : value - factor;
      }
    }
  };
}
