import { E2M1FN, E2M3FN, E3M2FN, E4M3FN, E5M2, type FloatFormat } from "../../numeric/formats";
import { blankScales, type RecipeFamily, type Scales, unlessRowsDivideBy } from "../recipe";

const BLOCK = 32;
const ELEMENTS = [E4M3FN, E5M2, E2M3FN, E3M2FN, E2M1FN];
const MODES = ["floor", "ceil", "even", "rceil"] as const;
type Mode = (typeof MODES)[number];
/** How each mode gets a power of two from a block's largest value. */
const MODE_LABELS: Record<Mode, string> = {
  floor: "largest value rounded down",
  ceil: "largest value rounded up",
  even: "largest value rounded to nearest",
  rceil: "scale rounded up",
};

const MANTISSA = 0x7fffff;
const INFINITY_BITS = 0x7f800000;
const NAN_BYTE = 255;

/** What each E8M0 byte stands for, and its reciprocal. */
const POWERS = Float32Array.from({ length: 256 }, (_, b) =>
  b === NAN_BYTE ? NaN : 2 ** (b - 127),
);
const RECIPROCALS = POWERS.map((power) => 1 / power);

/** OCP microscaling as in torchao: a power-of-two scale for every 32 values of a row. */
export const mx: RecipeFamily = ({ torchao = "0.18" }) =>
  ELEMENTS.flatMap((format) =>
    MODES.map((mode) => ({
      name: `mx:${format.name}:${mode}`,
      label: `mxfp${format.bits} e${format.exponentBits}m${format.mantissaBits} (${MODE_LABELS[mode]})`,
      format,
      overflow: "saturate",
      clipsByDesign: mode === "floor" || mode === "even",
      onNonFinite: (worst) =>
        worst === "Inf" && torchao === "0.18"
          ? "The block's scale becomes huge, which flushes its other values to zero."
          : "Every block that holds one loses its scale, and reads back as all NaN.",
      scaling: {
        grain: { kind: "run", width: BLOCK },
        scalesFor: (peaks) => scalesFor(peaks, format, mode, torchao === "0.18"),
      },
      objection: unlessRowsDivideBy(BLOCK),
    })),
  );

function scalesFor(peaks: Float32Array, format: FloatFormat, mode: Mode, isOld: boolean): Scales {
  const scales = blankScales(peaks.length);
  const { multipliers, inverses, stored } = scales;
  const allBits = new Int32Array(peaks.buffer, peaks.byteOffset, peaks.length);
  const topExponent = Math.floor(Math.log2(format.max));
  // Adding this to the amax's bits carries into the exponent when the mode rounds up.
  const carry = { floor: 0, ceil: MANTISSA, even: 1 << (22 - format.mantissaBits), rceil: 0 }[mode];
  const isRceil = mode === "rceil";
  // 0.18 does not undo the smallest scale, so such a block reads back too small.
  const smallestMultiplier = isOld ? (isRceil ? 1 : 2 ** 126) : 2 ** 127;

  for (let block = 0; block < peaks.length; block++) {
    const bits = allBits[block] as number;
    let byte: number;
    if (bits > INFINITY_BITS || (bits === INFINITY_BITS && !isOld)) byte = NAN_BYTE;
    else if (!isRceil) byte = Math.max(0, ((bits + carry) >>> 23) - topExponent);
    else if (isOld) byte = ceilingByLogarithm((peaks[block] as number) / format.max);
    else byte = ceilingByBits((peaks[block] as number) * Math.fround(1 / format.max));
    stored[block] = byte;
    inverses[block] = POWERS[byte] as number;
    multipliers[block] = byte === 0 ? smallestMultiplier : (RECIPROCALS[byte] as number);
    // 0.18 reads the NaN byte as a float32's exponent, which makes it divide by Inf.
    if (byte === NAN_BYTE && isOld && !isRceil) multipliers[block] = 0;
  }
  return scales;
}

const scratch = new Float32Array(1);
const scratchBits = new Int32Array(scratch.buffer);

function ceilingByBits(ratio: number): number {
  scratch[0] = ratio;
  const bits = scratchBits[0] as number;
  if (bits <= MANTISSA) return (scratch[0] as number) > 2 ** -127 ? 1 : 0;
  return (bits + MANTISSA) >>> 23;
}

/** A float32 logarithm cannot tell a power of two from a ratio up to about 50 ulps above it. */
function ceilingByLogarithm(ratio: number): number {
  scratch[0] = ratio;
  const bits = scratchBits[0] as number;
  if (bits > MANTISSA && (bits & MANTISSA) > 256) return (bits >>> 23) + 1;
  const exponent = Math.ceil(Math.fround(Math.log2(scratch[0] as number)));
  return Math.min(Math.max(exponent, -127), 127) + 127;
}
