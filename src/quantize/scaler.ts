// Turns a recipe's grain and scaling rule into the scales of each chunk.
import type { Kernels } from "../numeric/kernels";
import type { RunScales } from "../numeric/quantizer";
import type { Chunk } from "../numeric/scan";
import { elementCount, rowLength, type Tensor } from "../numeric/tensor";
import type { Recipe, Scales, Scaling } from "./recipe";
import { bandOf, type PeakTable, type Survey } from "./survey";

/** One recipe's scales for one tensor. */
export interface Scaler {
  /** How many scales the whole tensor has. */
  count: number;
  /** For the chunk now in the kernels. */
  scalesOf(chunk: Chunk): RunScales;
}

/** Told each batch of scales once, with their groups' amax and the place of the first. */
export type OnScales = (scales: Scales, peaks: Float32Array, index: number) => void;

/** The tensor as the recipe sees it. Survey and scan this one. */
export function viewFor({ scaling }: Recipe, tensor: Tensor): Tensor {
  if (scaling?.grain.kind !== "flat") return tensor;
  const { width } = scaling.grain;
  const { name, dtype } = tensor;
  const shape = [elementCount(tensor.shape) / width, width];
  return { name, dtype, shape, readInto: (target, offset) => tensor.readInto(target, offset) };
}

export function scalerFor(
  kernels: Kernels,
  { scaling }: Recipe,
  survey: Survey,
  onScales?: OnScales,
): Scaler {
  if (!scaling) return uniform(0, { multipliers: Float32Array.of(1) });
  const { grain } = scaling;
  const table = survey.tables.get(grain.kind);
  if (!table && grain.kind !== "tensor") return local(kernels, scaling, survey, onScales);

  const peaks = table?.peaks ?? Float32Array.of(survey.amax);
  const scales = scaling.scalesFor(peaks, survey.amax);
  onScales?.(scales, peaks, 0);
  return table ? tabled(kernels, table, scales) : uniform(1, scales);
}

function uniform(count: number, { multipliers, inverses }: Omit<Scales, "stored">): Scaler {
  return {
    count,
    scalesOf: ({ rows, columns }) => ({
      width: columns,
      multipliers: new Float32Array(rows).fill(multipliers[0] as number),
      inverses: inverses && new Float32Array(rows).fill(inverses[0] as number),
    }),
  };
}

/** Each group lies within one chunk, so there is no table to grow with the tensor. */
function local(
  kernels: Kernels,
  scaling: Scaling,
  { tensor, amax }: Survey,
  onScales?: OnScales,
): Scaler {
  const columns = rowLength(tensor);
  const width = "width" in scaling.grain ? scaling.grain.width : columns;
  const perRow = Math.ceil(columns / width);
  return {
    count: (elementCount(tensor.shape) / columns) * perRow,
    scalesOf(chunk) {
      const peaks = kernels.quantizer.runPeaks(chunk, width);
      const scales = scaling.scalesFor(peaks, amax);
      onScales?.(scales, peaks, chunk.row * perRow + chunk.column / width);
      return { width, multipliers: scales.multipliers, inverses: scales.inverses };
    },
  };
}

function tabled(
  { capacity }: Kernels,
  table: PeakTable,
  { multipliers, inverses }: Scales,
): Scaler {
  const perBand = multipliers.length / table.ends.length;
  const buffers = [new Float32Array(capacity), new Float32Array(capacity)] as const;
  return {
    count: multipliers.length,
    scalesOf(chunk) {
      const width = Math.min(table.width, chunk.columns);
      const perRow = Math.ceil(chunk.columns / width);
      const spread = (source: Float32Array, into: Float32Array) => {
        for (let row = 0; row < chunk.rows; row++) {
          const first =
            bandOf(table, chunk.row + row) * perBand + Math.floor(chunk.column / table.width);
          into.set(source.subarray(first, first + perRow), row * perRow);
        }
        return into.subarray(0, chunk.rows * perRow);
      };
      return {
        width,
        multipliers: spread(multipliers, buffers[0]),
        inverses: inverses && spread(inverses, buffers[1]),
      };
    },
  };
}
