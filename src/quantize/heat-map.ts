// Sums a recipe's harm by row, by channel (column) and by block.
import { formatShare } from "../protocol/format";

/** What happened to the values in one part of a tensor. */
export interface Spot {
  count: number;
  nonZero: number;
  /** Σx² and Σ(y - x)². A value that turns into Inf or NaN counts as lost whole. */
  energy: number;
  noise: number;
  /** Σ|x| and Σ(|y| - |x|). */
  magnitude: number;
  drift: number;
  worstError: number;
  flushed: number;
  saturated: number;
}

/** Cells are row-major. Those on the far edges may be smaller. */
export interface HeatMap {
  rows: number;
  columns: number;
  cellRows: number;
  cellColumns: number;
  cells: Spot[];
}

export type Cause = "noise" | "flushed" | "saturated";

/** A part that holds far more than its share of some harm. Ranges leave out their ends. */
export interface Culprit {
  cause: Cause;
  kind: "row" | "channel" | "block";
  rows?: [number, number];
  columns?: [number, number];
  /** Its share of the whole tensor's harm of that cause. */
  share: number;
}

const CAUSES: Cause[] = ["saturated", "flushed", "noise"];
const GRID = { rows: 32, columns: 64 };
/** Longer axes are summed in runs, which bounds memory. */
const MOST_LINES = 2 ** 18;
/** A culprit holds this many times its fair share, and at least MIN_SHARE. */
const STANDS_OUT = 4;
const MIN_SHARE = 0.02;
/** Fewer flushed values than this fall anywhere by chance. */
const MIN_FLUSHED = 8;
const MOST_CULPRITS = 3;

/** The smallest power of two that cuts `size` into at most `parts`, so that cells follow blocks. */
const stride = (size: number, parts: number) =>
  2 ** Math.max(0, Math.ceil(Math.log2(size / parts)));

class Lines {
  readonly stride: number;
  readonly noise: Float64Array;
  readonly flushed: Float64Array;
  readonly saturated: Float64Array;

  constructor(readonly size: number) {
    this.stride = stride(size, MOST_LINES);
    const blank = () => new Float64Array(Math.ceil(size / this.stride));
    [this.noise, this.flushed, this.saturated] = [blank(), blank(), blank()];
  }

  add(line: number, noise: number, isFlushed: boolean, isSaturated: boolean): void {
    const at = this.stride === 1 ? line : Math.floor(line / this.stride);
    (this.noise[at] as number) += noise;
    if (isFlushed) (this.flushed[at] as number)++;
    if (isSaturated) (this.saturated[at] as number)++;
  }
}

/** Takes a matrix's values one by one, in row-major order. */
export class HarmMap {
  private readonly map: HeatMap;
  private readonly byRow: Lines;
  private readonly byColumn: Lines;
  private readonly across: number;
  private row = 0;
  private column = 0;
  private cell: Spot;

  constructor(rows: number, columns: number) {
    const [cellRows, cellColumns] = [stride(rows, GRID.rows), stride(columns, GRID.columns)];
    this.across = Math.ceil(columns / cellColumns);
    const cells = Array.from({ length: Math.ceil(rows / cellRows) * this.across }, blankSpot);
    this.map = { rows, columns, cellRows, cellColumns, cells };
    this.cell = cells[0] as Spot;
    this.byRow = new Lines(rows);
    this.byColumn = new Lines(columns);
  }

  add(value: number, restored: number, isSaturated: boolean): void {
    const { cell } = this;
    const size = Math.abs(value);
    const error = Number.isFinite(restored) ? Math.abs(restored) - size : size;
    const isFlushed = restored === 0 && size > 0;
    cell.count++;
    if (size > 0) cell.nonZero++;
    cell.energy += size * size;
    cell.noise += error * error;
    cell.magnitude += size;
    cell.drift += error;
    if (Math.abs(error) > cell.worstError) cell.worstError = Math.abs(error);
    if (isFlushed) cell.flushed++;
    if (isSaturated) cell.saturated++;
    this.byRow.add(this.row, error * error, isFlushed, isSaturated);
    this.byColumn.add(this.column, error * error, isFlushed, isSaturated);
    this.advance();
  }

  heatMap(): HeatMap {
    return this.map;
  }

  culprits(): Culprit[] {
    const { byRow, byColumn, map } = this;
    return CAUSES.flatMap((cause): Culprit[] => {
      const rows = standouts(byRow[cause], cause);
      const channels = standouts(byColumn[cause], cause);
      // A bad row or channel already explains the blocks that it crosses.
      const blocks =
        rows.length + channels.length > 0
          ? []
          : standouts(
              map.cells.map((it) => it[cause]),
              cause,
            );
      return [
        ...rows.map(({ index, share }) => ({
          cause,
          kind: "row" as const,
          share,
          rows: span(index, byRow.stride, map.rows),
        })),
        ...channels.map(({ index, share }) => ({
          cause,
          kind: "channel" as const,
          share,
          columns: span(index, byColumn.stride, map.columns),
        })),
        ...blocks.map(({ index, share }) => ({
          cause,
          kind: "block" as const,
          share,
          ...placeOfCell(map, index),
        })),
      ];
    });
  }

  private advance(): void {
    const { columns, cellRows, cellColumns, cells } = this.map;
    if (++this.column === columns) {
      this.column = 0;
      this.row++;
    }
    if ((this.column & (cellColumns - 1)) !== 0) return;
    this.cell =
      cells[Math.floor(this.row / cellRows) * this.across + this.column / cellColumns] ?? this.cell;
  }
}

function blankSpot(): Spot {
  return {
    count: 0,
    nonZero: 0,
    energy: 0,
    noise: 0,
    magnitude: 0,
    drift: 0,
    worstError: 0,
    flushed: 0,
    saturated: 0,
  };
}

function span(index: number, step: number, size: number): [number, number] {
  return [index * step, Math.min((index + 1) * step, size)];
}

export function placeOfCell({ rows, columns, cellRows, cellColumns }: HeatMap, index: number) {
  const across = Math.ceil(columns / cellColumns);
  return {
    rows: span(Math.floor(index / across), cellRows, rows),
    columns: span(index % across, cellColumns, columns),
  };
}

function standouts(harms: Float64Array | number[], cause: Cause) {
  let total = 0;
  for (const harm of harms) total += harm;
  const least = Math.max(
    total * Math.max(MIN_SHARE, STANDS_OUT / harms.length),
    cause === "flushed" ? MIN_FLUSHED : 0,
  );
  const found = [];
  for (const [index, harm] of harms.entries()) {
    if (harm > 0 && harm >= least) found.push({ index, share: harm / total });
  }
  return found.sort((a, b) => b.share - a.share).slice(0, MOST_CULPRITS);
}

/** "row 7", or "rows 0-127, channels 64-95". */
export function describePlace({ rows, columns }: Pick<Culprit, "rows" | "columns">): string {
  const range = (noun: string, [from, to]: [number, number]) =>
    to - from === 1 ? `${noun} ${from}` : `${noun}s ${from}-${to - 1}`;
  return [rows && range("row", rows), columns && range("channel", columns)]
    .filter(Boolean)
    .join(", ");
}

const HARMS: Record<Cause, string> = {
  noise: "squared error",
  flushed: "underflow",
  saturated: "saturation",
};

/** A sentence for each cause that has culprits, or one that says there are none. */
export function describeCulprits(culprits: readonly Culprit[]): string[] {
  const sentences = CAUSES.flatMap((cause) => {
    const places = culprits
      .filter((it) => it.cause === cause)
      .map((it) => `${describePlace(it)} (${formatShare(it.share)})`);
    return places.length > 0 ? `The ${HARMS[cause]} gathers in ${places.join("; ")}.` : [];
  });
  return sentences.length > 0 ? sentences : ["No row, channel or block stands out."];
}
