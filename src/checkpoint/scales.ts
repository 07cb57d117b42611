// Pairs quantized weights with their scales, by the names that the quantizing libraries give them.
import { DTYPES } from "../numeric/dtypes";
import type { Kernels } from "../numeric/kernels";
import { elementCount, type Tensor } from "../numeric/tensor";
import { readValues } from "../numeric/values";
import type { Checkpoint, StoredTensor } from "./checkpoint";
import { asFloat4 } from "./dtype-names";
import { isShape, isSize } from "./limits";
import { rowMajorStrides } from "./views/blocks";

/** One step from stored values to real ones. Each of its values serves a block of the weight. */
export interface Factor {
  operation: "subtract" | "multiply" | "divide";
  tensor: Tensor;
  /** A block's size along each of the weight's dimensions. Undefined if the shapes do not fit. */
  block?: number[];
}

export interface Scaled {
  /** Packed fp4 is unpacked. */
  codes: Tensor;
  factors: Factor[];
}

/** By the weight's name. */
export function pairScales({ tensors, quantization }: Checkpoint): Map<string, Scaled> {
  const pairs = new Map<string, Scaled>();
  const candidates = tensors.filter(
    ({ dtype, affine, absent }) => !absent && (dtype.bits <= 8 || affine),
  );
  if (candidates.length === 0) return pairs;
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
  const find = (...names: string[]) =>
    names.map((name) => byName.get(name)).find((it) => it && !it.absent);
  const hints = blockHints(quantization);

  for (const weight of candidates) {
    const found = partsOf(weight, find);
    if (!found) continue;
    const factors = found.steps.flatMap(([operation, tensor]) =>
      tensor ? { operation, tensor, block: blockOf(found.codes.shape, tensor.shape, hints) } : [],
    );
    pairs.set(weight.name, { codes: found.codes, factors });
  }
  return pairs;
}

type Find = (...names: string[]) => StoredTensor | undefined;
type Step = [Factor["operation"], Tensor | undefined];

function partsOf(weight: StoredTensor, find: Find): { codes: Tensor; steps: Step[] } | undefined {
  const { name, dtype, affine } = weight;
  if (affine)
    return {
      codes: weight,
      steps: [
        ["subtract", affine.zeroPoint],
        ["multiply", affine.scale],
      ],
    };
  if (dtype === DTYPES.bool || /scale(s|_inv|_2)?$|zero_point$/.test(name)) return undefined;

  // gpt-oss: each block of 16 bytes has one scale.
  const mx =
    /[._]blocks$/.test(name) && dtype === DTYPES.uint8 && find(name.replace(/blocks$/, "scales"));
  if (mx)
    return {
      codes: asFloat4(weight),
      steps: [["multiply", { ...asScale(mx), shape: [...mx.shape, 1] }]],
    };

  const stem = name.replace(/_packed$/, "");
  // Despite its name, `scale_inv` multiplies too. `input_scale` is for activations.
  const sibling = /(^|\.)(weight|qdata|_data)$/.test(stem) ? stem.replace(/[^.]*$/, "") : undefined;
  const siblings =
    sibling === undefined ? [] : ["scale", "_scale", "scale_weight"].map((it) => sibling + it);
  const scale = find(`${stem}_scale_inv`, `${stem}_scale`, ...siblings);
  if (!scale) return undefined;
  const [second, global] = [find(`${stem}_scale_2`), find(`${stem}_global_scale`)];
  const isPacked = dtype === DTYPES.uint8 && (stem !== name || second || scale.dtype.bits === 8);
  return {
    codes: isPacked ? asFloat4(weight) : weight,
    steps: [
      ["subtract", find(`${stem}_zero_point`)],
      ["multiply", asScale(scale)],
      ["multiply", second],
      ["divide", global],
    ],
  };
}

/** MX scales are often saved as plain bytes. */
function asScale(tensor: Tensor): Tensor {
  return tensor.dtype === DTYPES.uint8 ? { ...tensor, dtype: DTYPES.float8_e8m0fnu } : tensor;
}

const USUAL_BLOCK = 128;

/** The block that the config names, for the last dimensions. */
function blockHints(quantization: Checkpoint["quantization"]): number[] {
  const groups = Object.values(quantization?.config_groups ?? {}) as {
    weights?: Record<string, unknown>;
  }[];
  const weights = groups[0]?.weights;
  const block = quantization?.weight_block_size ?? weights?.block_structure;
  if (isShape(block)) return block;
  return isSize(weights?.group_size) ? [weights.group_size] : [];
}

/** A scale of fewer dimensions serves the first ones, unless it has one value for each column. */
function gridOf(shape: readonly number[], scale: readonly number[]): readonly number[] {
  const last = scale.length - 1;
  if (scale[last] === shape[last] || scale[last] !== shape.at(-1)) return scale;
  return [...scale.slice(0, last), ...shape.slice(last, -1).fill(1), ...scale.slice(last)];
}

function blockOf(shape: readonly number[], scale: readonly number[], hints: number[]) {
  if (elementCount(scale) === 1) return shape.map((size) => Math.max(size, 1));
  if (scale.length > shape.length) return undefined;
  const grid = gridOf(shape, scale);
  // With ragged edges the shapes allow several sizes: 192 rows in 2 blocks are 128 + 64, not 96 + 96.
  const block = shape.map((size, axis) => {
    const count = grid[axis] ?? 1;
    const powerOfTwo = 2 ** Math.ceil(Math.log2(size / count));
    const sizes = [
      hints[hints.length - shape.length + axis] ?? 0,
      USUAL_BLOCK,
      size / count,
      powerOfTwo,
    ];
    return sizes.find((it) => Number.isInteger(it) && Math.ceil(size / it) === count) ?? 0;
  });
  return block.includes(0) ? undefined : block;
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
  const appliers = factors.map((factor) => applier(kernels, codes.shape, factor));
  return {
    name: codes.name,
    dtype: DTYPES.float32,
    shape: codes.shape,
    readInto(target, offset) {
      const real = new Float32Array(target.length / 4);
      for (let done = 0; done < real.length; done += kernels.capacity) {
        const start = offset / 4 + done;
        const values = new Float64Array(Math.min(kernels.capacity, real.length - done));
        readValues(kernels, codes, start, values);
        for (const apply of appliers) apply(values, start);
        real.set(values, done);
      }
      // Only now, since `target` may be the kernels' own memory.
      target.set(new Uint8Array(real.buffer));
    },
  };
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
