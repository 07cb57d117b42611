/** Which codes of a format are not ordinary numbers. */
export type Specials =
  /** The top exponent holds the infinities and the NaNs. */
  | "ieee"
  /** No infinity. The all-ones magnitude is NaN. */
  | "fn"
  /** No infinity and no -0, whose code is the one NaN. */
  | "fnuz"
  /** Every code is a finite number. */
  | "none"
  /** A bare exponent: no sign, no zero, no subnormals. All ones is NaN. */
  | "scale";

export interface FloatFormat {
  /** As torch and ml_dtypes name it. */
  name: string;
  bits: number;
  exponentBits: number;
  mantissaBits: number;
  bias: number;
  specials: Specials;
  /** The largest finite value. */
  max: number;
  minNormal: number;
  /** The smallest positive value. */
  minSubnormal: number;
}

export function format(
  name: string,
  exponentBits: number,
  mantissaBits: number,
  bias: number,
  specials: Specials,
): FloatFormat {
  const isScale = specials === "scale";
  const step = 2 ** -mantissaBits;
  const topExponent = 2 ** exponentBits - (specials === "ieee" || isScale ? 2 : 1) - bias;
  const minNormal = 2 ** ((isScale ? 0 : 1) - bias);
  return {
    name,
    bits: (isScale ? 0 : 1) + exponentBits + mantissaBits,
    exponentBits,
    mantissaBits,
    bias,
    specials,
    max: (2 - (specials === "fn" ? 2 * step : step)) * 2 ** topExponent,
    minNormal,
    minSubnormal: minNormal * step,
  };
}

export const FLOAT32 = format("float32", 8, 23, 127, "ieee");
export const TFLOAT32 = format("tfloat32", 8, 10, 127, "ieee");
export const BFLOAT16 = format("bfloat16", 8, 7, 127, "ieee");
export const FLOAT16 = format("float16", 5, 10, 15, "ieee");
export const E4M3FN = format("float8_e4m3fn", 4, 3, 7, "fn");
export const E5M2 = format("float8_e5m2", 5, 2, 15, "ieee");
/** The two fp8 formats of AMD's MI300. */
export const E4M3FNUZ = format("float8_e4m3fnuz", 4, 3, 8, "fnuz");
export const E5M2FNUZ = format("float8_e5m2fnuz", 5, 2, 16, "fnuz");
/** Gaudi2's e4m3, which ends at 240. */
export const E4M3 = format("float8_e4m3", 4, 3, 7, "ieee");
export const E2M3FN = format("float6_e2m3fn", 2, 3, 1, "none");
export const E3M2FN = format("float6_e3m2fn", 3, 2, 3, "none");
export const E2M1FN = format("float4_e2m1fn", 2, 1, 1, "none");
/** The shared scale of an MX block. */
export const E8M0 = format("float8_e8m0fnu", 8, 0, 127, "scale");

export const FORMATS: readonly FloatFormat[] = [
  FLOAT32,
  TFLOAT32,
  BFLOAT16,
  FLOAT16,
  E4M3FN,
  E5M2,
  E4M3FNUZ,
  E5M2FNUZ,
  E4M3,
  E2M3FN,
  E3M2FN,
  E2M1FN,
  E8M0,
];
