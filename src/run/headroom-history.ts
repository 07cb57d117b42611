// Each layer's bits of headroom over the run, in memory that does not grow with it.
import type { EventOf, LayerMeasures } from "../protocol/events";
import { headroomBits } from "./headroom";
import type { StepRange } from "./series";

const MAX_COLUMNS = 64;
const MAX_ROWS = 40;

/** Null where the layer was not measured, and "overflow" where its output held an infinity. */
export type HeadroomCell = number | "overflow" | null;

export interface HeadroomMap {
  columns: StepRange[];
  /** In the model's order. */
  rows: { layer: string; cells: HeadroomCell[] }[];
  /** Layers that are left out because they never came as close to the limit as these. */
  roomier: number;
}

interface Column extends StepRange {
  /** The least headroom of each layer on any of these steps; -Infinity for an overflow. */
  bits: Map<string, number>;
}

export class HeadroomHistory {
  private columns: Column[] = [];
  private readonly layers = new Set<string>();
  private firstModel?: string;
  private stepsPerColumn = 1;

  add({ step, model, layers }: EventOf<"layers">): void {
    this.firstModel ??= model;
    const bits = new Map<string, number>();
    for (const layer of layers) {
      const own = outputHeadroom(layer);
      const path = model === this.firstModel ? layer.module : `${model}: ${layer.module}`;
      if (own !== undefined) bits.set(path || model, own);
    }
    if (bits.size === 0) return;
    for (const layer of bits.keys()) this.layers.add(layer);
    this.append({ first: step, last: step, bits });

    while (this.columns.length > MAX_COLUMNS) {
      this.stepsPerColumn *= 2;
      for (const column of this.columns.splice(0)) this.append(column);
    }
  }

  /** Undefined if no layer's output has a dtype narrow enough to run out of range. */
  map(): HeadroomMap | undefined {
    const least = (layer: string) =>
      Math.min(...this.columns.map(({ bits }) => bits.get(layer) ?? Infinity));
    const ranked = [...this.layers].map((layer) => ({ layer, least: least(layer) }));
    ranked.sort((a, b) => (a.least === b.least ? 0 : a.least - b.least));
    const shown = new Set(ranked.slice(0, MAX_ROWS).map(({ layer }) => layer));
    if (shown.size === 0) return undefined;
    return {
      columns: this.columns.map(({ first, last }) => ({ first, last })),
      rows: [...this.layers]
        .filter((layer) => shown.has(layer))
        .map((layer) => ({ layer, cells: this.columns.map(({ bits }) => cell(bits.get(layer))) })),
      roomier: this.layers.size - shown.size,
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
    for (const [layer, bits] of column.bits) {
      previous.bits.set(layer, Math.min(bits, previous.bits.get(layer) ?? Infinity));
    }
  }
}

function cell(bits: number | undefined): HeadroomCell {
  return bits === -Infinity ? "overflow" : (bits ?? null);
}

/** Only of layers that compute: a container hands on what one of them made. */
function outputHeadroom({ compute, inputs, outputs }: LayerMeasures): number | undefined {
  const [output] = outputs;
  if (!compute || !output || output.nan) return undefined;
  const finite = headroomBits({ ...output, inf: 0 });
  // An infinity beside small values is a mask, and one that came in is another layer's.
  const overflowed = output.inf && finite !== undefined && finite < 1;
  return overflowed && !inputs.some(({ inf }) => inf) ? -Infinity : finite;
}
