// The chart's geometry. Magnitudes are in the tensor's own units, on a logarithmic axis.
import type { ExponentHistogram } from "../../src/numeric/histogram";
import type { RecipeResult } from "../../src/quantize/check";

/** The magnitudes that a recipe can hold, once its scale is undone. */
export interface Reach {
  /** Below `minSubnormal` if some groups, being smaller, have a greater scale. */
  lowest: number;
  minSubnormal: number;
  minNormal: number;
  max: number;
}

/** Where scales differ, all but `lowest` describe the group that holds the largest value. */
export function reachOf({ format, scale = { min: 1, max: 1 } }: RecipeResult): Reach {
  return {
    lowest: format.minSubnormal / scale.max,
    minSubnormal: format.minSubnormal / scale.min,
    minNormal: format.minNormal / scale.min,
    max: format.max / scale.min,
  };
}

/** In powers of two, on each side. */
const MARGIN = 3;
/** A format's limit further than this from every value would only squeeze the histogram. */
const NEARBY = 20;
const MAX_TICKS = 7;

export class Axis {
  private readonly from: number;
  private readonly to: number;

  constructor({ minExponent, counts }: ExponentHistogram, reaches: Reach[]) {
    const maxExponent = minExponent + counts.length;
    const limits = reaches
      .flatMap(({ minSubnormal, max }) => [Math.log2(minSubnormal), Math.log2(max)])
      .filter((limit) => limit > minExponent - NEARBY && limit < maxExponent + NEARBY);
    this.from = Math.min(minExponent, ...limits) - MARGIN;
    this.to = Math.max(maxExponent, ...limits) + MARGIN;
  }

  /** From 0 at the left edge to 100 at the right, and no further. */
  percent(magnitude: number): number {
    const place = (Math.log2(magnitude) - this.from) / (this.to - this.from);
    return 100 * Math.min(Math.max(place, 0), 1);
  }

  /** The style that stretches an element between two magnitudes. */
  span(low: number, high: number): { left: string; right: string } {
    return { left: `${this.percent(low)}%`, right: `${100 - this.percent(high)}%` };
  }

  ticks(): { label: string; percent: number }[] {
    return decades(this.from * Math.log10(2), this.to * Math.log10(2), MAX_TICKS).map((power) => ({
      label: Math.abs(power) <= 3 ? String(Number(`1e${power}`)) : `1e${power}`,
      percent: this.percent(10 ** power),
    }));
  }
}

/** Evenly spaced whole powers of ten between two logarithms. */
export function decades(from: number, to: number, atMost: number): number[] {
  const step = Math.max(1, Math.ceil((to - from) / atMost));
  const powers: number[] = [];
  for (let power = Math.ceil(from / step) * step; power <= to; power += step) powers.push(power);
  return powers;
}
