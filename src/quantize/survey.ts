import { Failure } from "../failure";
import { FLOAT32 } from "../numeric/formats";
import { Kernels, type Summary } from "../numeric/kernels";
import { type Chunk, scan } from "../numeric/scan";
import { addSummary, emptySummary, plainStatistics } from "../numeric/statistics";
import { elementCount, type Progress, rowLength, stage, type Tensor } from "../numeric/tensor";
import { formatShape } from "../protocol/format";

/** What a first pass learns of a tensor, from which recipes work out their scales. */
export interface Survey {
  tensor: Tensor;
  rows: number;
  summary: Summary;
  amax: number;
  /** The amax of each row that the chunk now in the kernels touches. */
  rowAmax(chunk: Chunk): Float32Array;
  /** Starts another pass over the same values. */
  rescan(progress: Progress): Iterable<Chunk>;
}

/**
 * With "keep", a NaN or an Inf becomes the amax, as it does in the real libraries. With "drop"
 * they read as zeros, so that the rest of the tensor can still be judged.
 */
export function survey(
  kernels: Kernels,
  tensor: Tensor,
  nonFinite: "keep" | "drop",
  progress: Progress,
): Survey {
  requireFloats(tensor);
  const rangeShare = Kernels.loadsExactly(tensor.dtype) ? 0 : 0.9;
  if (rangeShare > 0) requireFloat32Range(tensor, stage(progress, 0, rangeShare));

  const amaxOf = ({ nan, inf, absmax }: Summary) => {
    if (nonFinite === "drop" || nan + inf === 0) return absmax;
    return nan > 0 ? NaN : Infinity;
  };
  const columns = rowLength(tensor);
  const rows = elementCount(tensor.shape) / columns;
  // Rows that fit in a chunk get their amax when it is loaded, so there is no table to grow.
  const longRows = columns > kernels.capacity ? new Float32Array(rows) : undefined;
  const summary = emptySummary();
  for (const { row } of scan(kernels, tensor, stage(progress, rangeShare, 1))) {
    const part = kernels.summarize();
    addSummary(summary, part);
    if (longRows) longRows[row] = Math.max(longRows[row] as number, amaxOf(part));
  }

  return {
    tensor,
    rows,
    summary,
    amax: amaxOf(summary),
    rowAmax: ({ row }) => longRows?.subarray(row, row + 1) ?? kernels.absmax(columns),
    *rescan(progress) {
      for (const chunk of scan(kernels, tensor, progress)) {
        if (nonFinite === "drop" && summary.nan + summary.inf > 0) kernels.dropNonFinite();
        yield chunk;
      }
    },
  };
}

function requireFloats({ name, dtype, shape }: Tensor): void {
  if (dtype.kind !== "float") {
    throw new Failure(
      "not-floating-point",
      `"${name}" is ${dtype.name}, and recipes quantize only real floating-point values. Choose a floating-point tensor.`,
    );
  }
  if (elementCount(shape) === 0) {
    throw new Failure(
      "empty-tensor",
      `"${name}" has the shape ${formatShape(shape)}, so it holds no values. Choose another tensor.`,
    );
  }
}

/** Recipes start from float32. A value lost on the way there would be missing from the counts. */
function requireFloat32Range(tensor: Tensor, progress: Progress): void {
  const { absmax, absmin } = plainStatistics(tensor, progress);
  if ((absmax ?? 0) > FLOAT32.max || (absmin ?? 1) < FLOAT32.minSubnormal) {
    throw new Failure(
      "beyond-float32",
      `"${tensor.name}" holds values outside the range of float32, in which the recipes work. Rescale it, or keep it in ${tensor.dtype.name}.`,
    );
  }
}
