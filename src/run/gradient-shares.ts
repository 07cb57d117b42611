// Each layer's share of the gradient norm over the run, in memory that does not grow with it.
import type { EventOf } from "../protocol/events";
import type { StepRange } from "./series";

const MAX_COLUMNS = 64;
const MAX_ROWS = 40;

export interface ShareMap {
  columns: StepRange[];
  /** In the model's order. A cell is the mean share of the squared norm on the column's steps. */
  rows: { layer: string; cells: number[] }[];
  /** Layers that are left out because their share was never as large as these had. */
  smaller: number;
}

interface Column extends StepRange {
  count: number;
  sums: Map<string, number>;
}

/** Of one optimizer's parameters. */
export class ShareHistory {
  private columns: Column[] = [];
  private readonly layers: string[] = [];
  private stepsPerColumn = 1;

  add({ step, gradientShares }: EventOf<"step">): void {
    if (!gradientShares) return;
    // A step lists only its largest shares, so a new layer goes after the one before it there.
    let at = -1;
    for (const { layer } of gradientShares) {
      const known = this.layers.indexOf(layer);
      if (known < 0) this.layers.splice(++at, 0, layer);
      else at = known;
    }
    // After a rollback, the steps that are made again replace the earlier ones.
    this.columns = this.columns.filter(({ first }) => first < step);
    const sums = new Map(gradientShares.map(({ layer, share }) => [layer, share]));
    this.append({ first: step, last: step, count: 1, sums });
    while (this.columns.length > MAX_COLUMNS) {
      this.stepsPerColumn *= 2;
      for (const column of this.columns.splice(0)) this.append(column);
    }
  }

  /** Undefined unless there are several layers to share the norm. */
  map(): ShareMap | undefined {
    if (this.layers.length < 2) return undefined;
    const rows = this.layers.map((layer) => ({
      layer,
      cells: this.columns.map(({ sums, count }) => (sums.get(layer) ?? 0) / count),
    }));
    const ranked = rows.toSorted((a, b) => Math.max(...b.cells) - Math.max(...a.cells));
    const shown = new Set(ranked.slice(0, MAX_ROWS));
    return {
      columns: this.columns.map(({ first, last }) => ({ first, last })),
      rows: rows.filter((row) => shown.has(row)),
      smaller: rows.length - shown.size,
    };
  }

  private append(column: Column): void {
    const previous = this.columns.at(-1);
    const slot = (step: number) => Math.floor(step / this.stepsPerColumn);
    if (!previous || slot(previous.first) !== slot(column.first)) {
      this.columns.push(column);
      return;
    }
    previous.last = column.last;
    previous.count += column.count;
    for (const [layer, sum] of column.sums) {
      previous.sums.set(layer, sum + (previous.sums.get(layer) ?? 0));
    }
  }
}
