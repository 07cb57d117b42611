// The arithmetic that torchao's float8 recipes share.
import { E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, type FloatFormat } from "../numeric/formats";

export const TORCHAO_FORMATS = [E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ];

/** The formats of the recipes that use e4m3 throughout: on NVIDIA, and on MI300. */
export const E4M3_FORMATS = [E4M3FN, E4M3FNUZ];

const MIN_AMAX = 1e-12;

/** The multiplier that puts `amax` on the format's largest value. The division is in float64. */
export function amaxToScale(format: FloatFormat, amax: number): number {
  return Math.fround(format.max / Math.max(amax, MIN_AMAX));
}

/**
 * Not the same as clearing the mantissa: the logarithm is a float32, so a scale a few ulps
 * under a power of two goes up to it.
 */
function floorToPowerOfTwo(scale: number): number {
  return 2 ** Math.floor(Math.fround(Math.log2(scale)));
}

export function amaxToPowerOfTwoScale(format: FloatFormat, amax: number): number {
  return floorToPowerOfTwo(amaxToScale(format, amax));
}
