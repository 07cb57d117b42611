// The pass that comes first when a scale depends on more than one chunk holds.
import type { Kernels } from "../numeric/kernels";
import { type Chunk, scan } from "../numeric/scan";
import { elementCount, type Progress, rowLength, type Tensor } from "../numeric/tensor";
import type { Grain, Recipe } from "./recipe";

/** The amax of groups that are a band of rows high and `width` columns wide, band by band. */
export interface PeakTable {
  /** The row at which each band ends. */
  ends: readonly number[];
  width: number;
  peaks: Float32Array;
}

export interface Survey {
  tensor: Tensor;
  /** NaN if no recipe needed it. */
  amax: number;
  /** By the kind of grain, for those whose groups reach across chunks. */
  tables: Map<Grain["kind"], PeakTable>;
}

/**
 * With "keep", a NaN or an Inf becomes the amax, as it does in the real libraries. With "drop"
 * they read as zeros, so that the rest of the tensor can still be judged.
 */
export type NonFinite = "keep" | "drop";

export function needsSurvey(kernels: Kernels, tensor: Tensor, { scaling }: Recipe): boolean {
  if (!scaling) return false;
  return (
    scaling.needsAmax ||
    scaling.grain.kind === "tensor" ||
    spansChunks(kernels, tensor, scaling.grain)
  );
}

export function survey(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  nonFinite: NonFinite,
  progress: Progress,
): Survey {
  const tables: Survey["tables"] = new Map();
  if (!recipes.some((recipe) => needsSurvey(kernels, tensor, recipe)))
    return { tensor, amax: NaN, tables };

  for (const { scaling } of recipes) {
    if (!scaling || !spansChunks(kernels, tensor, scaling.grain)) continue;
    tables.set(scaling.grain.kind, emptyTable(tensor, scaling.grain));
  }
  let amax = 0;
  for (const chunk of scan(kernels, tensor, progress)) {
    const peakOfChunk = () => kernels.absmax(chunk.count)[0] as number;
    let peak = peakOfChunk();
    if (nonFinite === "drop" && !Number.isFinite(peak)) {
      kernels.dropNonFinite();
      peak = peakOfChunk();
    }
    amax = Math.max(amax, peak);
    for (const table of tables.values()) addToTable(kernels, table, chunk, rowLength(tensor));
  }
  return { tensor, amax, tables };
}

/** The band that holds a row. */
export function bandOf({ ends }: Pick<PeakTable, "ends">, row: number): number {
  let [low, high] = [0, ends.length - 1];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((ends[middle] as number) > row) high = middle;
    else low = middle + 1;
  }
  return low;
}

function spansChunks({ capacity }: Kernels, tensor: Tensor, { kind }: Grain): boolean {
  return kind === "tile" || kind === "expert" || (kind === "row" && rowLength(tensor) > capacity);
}

function emptyTable(tensor: Tensor, grain: Grain): PeakTable {
  const columns = rowLength(tensor);
  const rows = elementCount(tensor.shape) / columns;
  const matrixRows = tensor.shape.at(-2) ?? 1;
  /** Bands start afresh in each matrix of a stack. */
  const bands = (height: number) => {
    const ends = [];
    for (let row = 0; row < rows; ) {
      row += Math.min(height, matrixRows - (row % matrixRows));
      ends.push(row);
    }
    return ends;
  };
  const table = (ends: readonly number[], width: number) => ({
    ends,
    width,
    peaks: new Float32Array(ends.length * Math.ceil(columns / width)),
  });
  if (grain.kind === "expert") return table(grain.offsets ?? bands(matrixRows), 1);
  return grain.kind === "tile" ? table(bands(grain.width), grain.width) : table(bands(1), columns);
}

function addToTable({ quantizer }: Kernels, table: PeakTable, chunk: Chunk, columns: number): void {
  const { ends, width, peaks } = table;
  const perBand = Math.ceil(columns / width);
  const raise = (band: number, found: Float32Array) => {
    const first = band * perBand + Math.floor(chunk.column / width);
    for (let i = 0; i < found.length; i++) {
      peaks[first + i] = Math.max(peaks[first + i] as number, found[i] as number);
    }
  };

  if (width > 1) {
    const found = quantizer.runPeaks(chunk, Math.min(width, chunk.columns));
    const perRow = found.length / chunk.rows;
    for (let row = 0; row < chunk.rows; row++) {
      raise(bandOf(table, chunk.row + row), found.subarray(row * perRow, (row + 1) * perRow));
    }
    return;
  }
  for (let from = 0; from < chunk.rows; ) {
    const band = bandOf(table, chunk.row + from);
    const to = Math.min((ends[band] as number) - chunk.row, chunk.rows);
    raise(band, quantizer.columnPeaks(chunk, from, to));
    from = to;
  }
}
