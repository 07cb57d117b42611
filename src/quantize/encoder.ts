import type { Target } from "../numeric/quantizer";
import { encode } from "../numeric/rounding";

/** `encode` for values that the format already holds, remembering each answer. */
export function encoderFor({ format, overflow }: Target): (value: number) => number {
  if (format.mantissaBits > 7) return (value) => encode(format, value, overflow);
  // With up to 7 mantissa bits, the top half of a float32 tells the values apart.
  const known = new Int32Array(2 ** 16).fill(-1);
  const float = new Float32Array(1);
  const bits = new Uint32Array(float.buffer);
  return (value) => {
    float[0] = value;
    const key = (bits[0] as number) >>> 16;
    if (known[key] === -1) known[key] = encode(format, value, overflow);
    return known[key] as number;
  };
}
