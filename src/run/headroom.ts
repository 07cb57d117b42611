import { FORMATS } from "../numeric/formats";
import type { TensorSummary } from "../protocol/tensor-summary";

/** With more exponent bits than float16, as in bfloat16 and float32, range is not the worry. */
const NARROW_EXPONENT_BITS = 5;

/**
 * How many times the largest value can double before it passes the dtype's maximum, rounded down
 * to a tenth. Undefined where that says nothing: a wide dtype, all zeros, or a value not finite.
 */
export function headroomBits({ dtype, min, max, nan, inf }: TensorSummary): number | undefined {
  const format = FORMATS.find(({ name }) => name === dtype);
  if (!format || format.exponentBits > NARROW_EXPONENT_BITS) return undefined;
  if (min === undefined || max === undefined || nan || inf) return undefined;
  const largest = Math.max(Math.abs(min), Math.abs(max));
  return largest === 0 ? undefined : Math.floor(Math.log2(format.max / largest) * 10) / 10;
}
