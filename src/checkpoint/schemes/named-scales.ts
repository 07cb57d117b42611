// Weights whose scales lie beside them under a usual name: compressed-tensors, ModelOpt, DeepSeek,
// gpt-oss and quanto. Torch's own quantized tensors carry theirs inside.
import { DTYPES } from "../../numeric/dtypes";
import { elementCount, type Tensor } from "../../numeric/tensor";
import type { Checkpoint } from "../checkpoint";
import { asFloat4 } from "../dtype-names";
import { isShape, isSize } from "../limits";
import { asScale, type Factor, present, type Scaled, type Scheme } from "./scheme";

type Step = [Factor["operation"], Tensor | undefined];

export const torchQuantized: Scheme = (stored, { checkpoint, find }) => {
  const { name, affine } = stored;
  if (!affine) return undefined;
  const steps: Step[] = [
    ["subtract", affine.zeroPoint],
    ["multiply", affine.scale],
  ];
  // A quantized nn.Linear keeps its weight in a tuple, and the scale of its output beside that.
  const layer = /^(.*)_packed_params\._packed_params\.0$/.exec(name)?.[1];
  return {
    name: layer === undefined ? name : `${layer}weight`,
    stored,
    parts: layer === undefined ? [] : present(find(`${layer}scale`), find(`${layer}zero_point`)),
    scaled: scaledBy(stored, steps, checkpoint),
  };
};

/** gpt-oss: each block of 16 bytes has one scale. */
export const mxBlocks: Scheme = (stored, { checkpoint, find }) => {
  const { name, dtype } = stored;
  const scale =
    dtype === DTYPES.uint8 && /[._]blocks$/.test(name) && find(name.replace(/blocks$/, "scales"));
  if (!scale) return undefined;
  const steps: Step[] = [["multiply", { ...asScale(scale), shape: [...scale.shape, 1] }]];
  const scaled = scaledBy(asFloat4(stored), steps, checkpoint);
  return { name: name.replace(/.blocks$/, ""), stored, parts: [scale], scaled };
};

export const namedScales: Scheme = (stored, { checkpoint, find }) => {
  const { name, dtype } = stored;
  if (dtype.bits > 8 || dtype === DTYPES.bool || /scale(s|_inv|_2)?$|zero_point$/.test(name))
    return undefined;
  const stem = name.replace(/_packed$/, "");
  // Despite its name, `scale_inv` multiplies too. `input_scale` is for activations.
  const sibling = /(^|\.)(weight|_data)$/.test(stem) ? stem.replace(/[^.]*$/, "") : undefined;
  const siblings =
    sibling === undefined ? [] : ["scale", "_scale", "scale_weight"].map((it) => sibling + it);
  const scale = find(`${stem}_scale_inv`, `${stem}_scale`, ...siblings);
  if (!scale) return undefined;
  const [second, global] = [find(`${stem}_scale_2`), find(`${stem}_global_scale`)];
  const zeroPoint = find(`${stem}_zero_point`);
  const isPacked = dtype === DTYPES.uint8 && (stem !== name || second || scale.dtype.bits === 8);
  const steps: Step[] = [
    ["subtract", zeroPoint],
    ["multiply", asScale(scale)],
    ["multiply", second],
    ["divide", global],
  ];
  return {
    name: stem.replace(/\._data$/, ""),
    stored,
    parts: present(scale, second, global, zeroPoint),
    scaled: scaledBy(isPacked ? asFloat4(stored) : stored, steps, checkpoint),
  };
};

function scaledBy(codes: Tensor, steps: Step[], { quantization }: Checkpoint): Scaled {
  const hints = blockHints(quantization);
  const factors = steps.flatMap(([operation, tensor]) =>
    tensor ? { operation, tensor, block: blockOf(codes.shape, tensor.shape, hints) } : [],
  );
  return { codes, factors };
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
