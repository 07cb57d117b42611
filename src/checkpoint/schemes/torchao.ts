// torchao's tensor subclasses. torch.save lists their parts as `weight.qdata` and `weight.scale`,
// and `save_pretrained` as `_weight_qdata` and `_weight_scale`.
import { DTYPES } from "../../numeric/dtypes";
import { elementCount, type Tensor } from "../../numeric/tensor";
import type { StoredTensor } from "../checkpoint";
import { asFloat4 } from "../dtype-names";
import { readBytes } from "../source";
import { asScale, type Factor, type Scaled, type Scheme } from "./scheme";

const IN_PICKLE = /^(.*)\.qdata$/;
const IN_SAFETENSORS = /^(.*\.|)_([^.]+)_qdata$/;
const UNKNOWN_FORM = "Ulpscope does not read this form of torchao's";

export const torchao: Scheme = (stored, { checkpoint, under }) => {
  if (!stored.name.endsWith("qdata")) return undefined;
  const [, module, parameter] = IN_SAFETENSORS.exec(stored.name) ?? [];
  const name = parameter ? module + parameter : IN_PICKLE.exec(stored.name)?.[1];
  if (name === undefined) return undefined;
  const prefix = stored.name.slice(0, -"qdata".length);
  const parts = under(stored.name.replace(/\.?[^.]*$/, "")).filter(
    (it) => it !== stored && it.name.startsWith(prefix),
  );
  const part = (key: string) => parts.find((it) => it.name === prefix + key && !it.absent);
  const isFloat6 = checkpoint.metadata.get(`${prefix}elem_dtype`)?.includes("fp6");
  const scaled = isFloat6 ? undefined : scaledOf(stored, part);
  const obstacle = part("act_pre_scale") && "part of its scale was moved into its input";
  return { name, stored, parts, scaled, obstacle: scaled ? obstacle : UNKNOWN_FORM };
};

function scaledOf(
  stored: StoredTensor,
  part: (key: string) => Tensor | undefined,
): Scaled | undefined {
  const [scale, zeroPoint] = [part("scale"), part("zero_point")];
  // Its 4-bit integers are packed for one kernel or another, and have zero points that are floats.
  if (!scale || stored.dtype.bits > 8 || zeroPoint?.dtype.kind === "float") return undefined;
  const isMicroscaled = scale.dtype.bits === 8;
  if (stored.dtype === DTYPES.uint8 && !isMicroscaled) return undefined;
  const codes = stored.dtype === DTYPES.uint8 ? asFloat4(stored) : stored;
  const steps: [Factor["operation"], Tensor | undefined][] = [
    ["subtract", zeroPoint],
    ["multiply", isMicroscaled ? inPlainOrder(asScale(scale), codes) : scale],
    ["multiply", part("per_tensor_scale")],
  ];
  const factors = steps.flatMap(([operation, tensor]) =>
    tensor ? { operation, tensor, block: evenBlock(codes.shape, tensor.shape) } : [],
  );
  return { codes, factors };
}

/** torchao's blocks always divide the weight. A scale of fewer dimensions serves the first ones. */
function evenBlock(shape: readonly number[], scale: readonly number[]): number[] | undefined {
  const grid = elementCount(scale) === 1 ? [] : scale;
  const block = shape.map((size, axis) => size / (grid[axis] ?? 1));
  return grid.length <= shape.length && block.every(Number.isInteger) ? block : undefined;
}

/**
 * MX and NVFP4 scales may be stored as the tensor cores read them, in padded tiles of 128 by 4.
 * Their shape tells, since the tiled one is at least four times as wide as the plain one.
 */
function inPlainOrder(scale: Tensor, { shape }: Tensor): Tensor {
  const [rows = 1, width = 1] = shape.slice(-2);
  const columns = Math.ceil(width / (scale.dtype === DTYPES.float8_e8m0fnu ? 32 : 16));
  const [down, across] = [Math.ceil(rows / 128), Math.ceil(columns / 4)];
  const tiled = [...shape.slice(0, -2), 32 * down, 16 * across];
  if (scale.shape.join() !== tiled.join()) return scale;

  const source = { ...scale, size: elementCount(tiled) };
  const bandBytes = 512 * across;
  return {
    ...scale,
    shape: [...shape.slice(0, -1), columns],
    readInto(target, offset) {
      let band: { index: number; bytes: Uint8Array } | undefined;
      for (let i = 0; i < target.length; i++) {
        const [line, column] = [Math.floor((offset + i) / columns), (offset + i) % columns];
        const row = line % rows;
        const index = Math.floor(line / rows) * down + (row >> 7);
        if (band?.index !== index)
          band = { index, bytes: readBytes(source, index * bandBytes, bandBytes) };
        const place = (column >> 2) * 512 + (row % 32) * 16 + ((row % 128) >> 5) * 4 + (column % 4);
        target[i] = band.bytes[place] as number;
      }
    },
  };
}
