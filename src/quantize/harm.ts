import type { Damage } from "../numeric/quantizer";

/** What a recipe did to some of a tensor's values. */
export interface Harm extends Damage {
  /** The multipliers of the groups that hold more than zeros. Infinity and 0 if there are none. */
  minScale: number;
  maxScale: number;
}

export function noHarm(): Harm {
  return {
    noise: 0,
    drift: 0,
    worstError: 0,
    zeros: 0,
    saturated: 0,
    minScale: Infinity,
    maxScale: 0,
  };
}

export function addHarm(total: Harm, part: Damage & Partial<Harm>): Harm {
  total.noise += part.noise;
  total.drift += part.drift;
  total.worstError = Math.max(total.worstError, part.worstError);
  total.zeros += part.zeros;
  total.saturated += part.saturated;
  total.minScale = Math.min(total.minScale, part.minScale ?? Infinity);
  total.maxScale = Math.max(total.maxScale, part.maxScale ?? 0);
  return total;
}

export function noteScales(harm: Harm, multipliers: Float32Array, peaks: Float32Array): void {
  let { minScale, maxScale } = harm;
  for (let group = 0; group < peaks.length; group++) {
    const multiplier = multipliers[group] as number;
    if (peaks[group] === 0) continue;
    if (multiplier < minScale) minScale = multiplier;
    if (multiplier > maxScale) maxScale = multiplier;
  }
  Object.assign(harm, { minScale, maxScale });
}
