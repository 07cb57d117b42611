import { planSafetensors } from "../checkpoint/safetensors-writer";
import { Failure } from "../failure";
import { DTYPES } from "../numeric/dtypes";
import type { Kernels } from "../numeric/kernels";
import { scan } from "../numeric/scan";
import { statistics } from "../numeric/statistics";
import { type Progress, stage, type Tensor } from "../numeric/tensor";
import { admit } from "./admit";
import { encoderFor } from "./encoder";
import type { Recipe } from "./recipe";
import { scalerFor, viewFor } from "./scaler";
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
  admit(tensor, [recipe]);
  const view = viewFor(recipe, tensor);
  const surveyed = survey(kernels, view, [recipe], "keep", stage(progress, 0, 0.05));
  const unwritten: [Float32Array, number][] = [];
  const scaler = scalerFor(kernels, recipe, surveyed, ({ stored }, _, index) =>
    unwritten.push([stored, index]),
  );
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
  // Before the first write, so that a refusal leaves no half-written file.
  if (recipe.format.specials === "none") requireCodesFor(kernels, tensor, recipe);
  write(header, 0);

  const encoder = encoderFor(recipe);
  for (const chunk of scan(kernels, view, stage(progress, 0.05, 1))) {
    const runScales = scaler.scalesOf(chunk);
    for (const [stored, index] of unwritten.splice(0)) write(stored, positionOf(scales, index));
    const { quantized } = kernels.quantizer.quantize(recipe, chunk, runScales);
    const chunkCodes = new Codes(chunk.count);
    for (let i = 0; i < chunk.count; i++) chunkCodes[i] = encoder(quantized[i] as number);
    if (recipe.rounding === "deepspeed") {
      // In a group of zeros DeepSpeed's 0 * Inf is NaN, which leaves only the sign bit set.
      runScales.multipliers.forEach((multiplier, group) => {
        const start = group * runScales.width;
        if (multiplier === 0)
          chunkCodes.fill(2 ** (recipe.format.bits - 1), start, start + runScales.width);
      });
    }
    write(chunkCodes, positionOf(codes, chunk.start));
  }
}

function requireCodesFor(kernels: Kernels, tensor: Tensor, recipe: Recipe): void {
  const { nan, inf } = statistics(kernels, tensor, () => {});
  // A cast and MX clip an Inf. Elsewhere it spoils the scale, and so turns into NaN.
  const clipsInf = !recipe.scaling || recipe.name.startsWith("mx:");
  if (nan === 0 && (inf === 0 || clipsInf)) return;
  throw new Failure(
    "no-nan-code",
    `"${tensor.name}" is not all finite, and ${recipe.name} has no code for NaN, so its output is not defined. Choose a format that has one.`,
  );
}
