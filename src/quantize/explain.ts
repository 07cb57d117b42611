// Where in a tensor one recipe does its harm.
import type { Kernels } from "../numeric/kernels";
import { round } from "../numeric/rounding";
import { scan } from "../numeric/scan";
import { elementCount, type Progress, rowLength, stage, type Tensor } from "../numeric/tensor";
import { admit } from "./admit";
import { encoderFor } from "./encoder";
import { type Culprit, HarmMap, type HeatMap } from "./heat-map";
import { isPortable, type Port, portsOf } from "./portability";
import type { Recipe } from "./recipe";
import { scalerFor, viewFor } from "./scaler";
import { survey } from "./survey";

export interface Explanation {
  recipe: string;
  heatMap: HeatMap;
  /** The rows, channels and blocks with the most error. */
  culprits: Culprit[];
  /** The place of the largest magnitude, which sets every scale that it falls under. */
  largest: { row: number; column: number; value: number };
  /** For fp8 recipes: what these bytes would do on other hardware. */
  ports: Port[];
}

export function explain(
  kernels: Kernels,
  tensor: Tensor,
  recipe: Recipe,
  progress: Progress,
): Explanation {
  admit(tensor, [recipe]);
  const view = viewFor(recipe, tensor);
  const scaler = scalerFor(
    kernels,
    recipe,
    survey(kernels, view, [recipe], "drop", stage(progress, 0, 0.1)),
  );
  const columns = rowLength(tensor);
  const map = new HarmMap(elementCount(tensor.shape) / columns, columns);
  const encoder = isPortable(recipe.format) ? encoderFor(recipe) : undefined;
  const byteCounts = new Float64Array(256);
  const unbounded = { ...recipe.format, max: Infinity };
  const { max } = recipe.format;
  let largest = { index: 0, value: 0 };

  for (const chunk of scan(kernels, view, stage(progress, 0.1, 1))) {
    kernels.dropNonFinite();
    const scales = scaler.scalesOf(chunk);
    const { quantized, restored } = kernels.quantizer.quantize(recipe, chunk, scales);
    const { values } = kernels;
    const runsPerRow = Math.ceil(chunk.columns / scales.width);
    const isSaturated = (i: number) => {
      const run =
        Math.floor(i / chunk.columns) * runsPerRow + Math.floor((i % chunk.columns) / scales.width);
      const scaled = Math.fround(
        Math.abs(values[i] as number) * (scales.multipliers[run] as number),
      );
      return scaled > max && round(unbounded, scaled, "saturate") > max;
    };

    for (let i = 0; i < chunk.count; i++) {
      const value = values[i] as number;
      const code = quantized[i] as number;
      map.add(value, restored[i] as number, !(Math.abs(code) < max) && isSaturated(i));
      if (Math.abs(value) > Math.abs(largest.value)) largest = { index: chunk.start + i, value };
      if (encoder) (byteCounts[encoder(code)] as number)++;
    }
  }
  return {
    recipe: recipe.name,
    heatMap: map.heatMap(),
    culprits: map.culprits(),
    largest: {
      row: Math.floor(largest.index / columns),
      column: largest.index % columns,
      value: largest.value,
    },
    ports: encoder ? portsOf(recipe.format, byteCounts) : [],
  };
}
