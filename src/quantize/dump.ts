import { planSafetensors } from "../checkpoint/safetensors-writer";
import { DTYPES } from "../numeric/dtypes";
import type { Kernels } from "../numeric/kernels";
import { encode } from "../numeric/rounding";
import { type Progress, stage, type Tensor } from "../numeric/tensor";
import { type Recipe, scalerFor } from "./recipe";
import { survey } from "./survey";

export type WriteAt = (
  data: Uint8Array | Uint16Array | Uint32Array | Float32Array,
  position: number,
) => void;

/**
 * Writes a safetensors file of the `codes` and `scales` that the real recipe gives, bit for bit,
 * including what a NaN or an Inf does to them.
 */
export function dumpQuantized(
  kernels: Kernels,
  tensor: Tensor,
  recipe: Recipe,
  write: WriteAt,
  progress: Progress,
): void {
  const surveyed = survey(kernels, tensor, "keep", stage(progress, 0, 0.05));
  const scaler = scalerFor(recipe, surveyed);
  const isWide = recipe.format.bits > 16;
  const Codes = isWide ? Uint32Array : Uint16Array;

  const codes = {
    name: "codes",
    dtype: isWide ? DTYPES.uint32 : DTYPES.uint16,
    shape: tensor.shape,
  };
  const scales = { name: "scales", dtype: DTYPES.float32, shape: [scaler.count] };
  const { header, positionOf } = planSafetensors(scaler.count > 0 ? [scales, codes] : [codes], {
    tensor: tensor.name,
    recipe: recipe.name,
  });
  write(header, 0);

  for (const chunk of surveyed.rescan(stage(progress, 0.05, 1))) {
    const { index, values } = scaler.scalesOf(chunk);
    if (scaler.count > 0) write(values, positionOf(scales, index));
    const chunkCodes = new Codes(chunk.count);
    kernels.quantize(recipe, values).forEach((value, i) => {
      chunkCodes[i] = encode(recipe.format, value, recipe.overflow);
    });
    write(chunkCodes, positionOf(codes, chunk.start));
  }
}
