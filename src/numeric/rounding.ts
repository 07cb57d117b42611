// The reference arithmetic: slow, plain, and the oracle that the kernels are tested against.
import { Failure } from "../failure";
import type { FloatFormat } from "./formats";

/**
 * What becomes of a value that rounds past the format's largest. "saturate" gives that largest
 * value. "non-finite" gives Inf, or NaN where the format has no Inf; one with neither saturates.
 */
export type Overflow = "saturate" | "non-finite";

const scratch = new DataView(new ArrayBuffer(8));

/** floor(log2(size)), read from the bits because `Math.log2` rounds up just under a power of 2. */
function binade(size: number): number {
  scratch.setFloat64(0, size);
  return (scratch.getUint16(0) >> 4) - 1023;
}

/** `2 ** exponent` for a float64's normal exponents, which V8 would compute far more slowly. */
function powerOfTwo(exponent: number): number {
  scratch.setUint32(0, (exponent + 1023) << 20);
  scratch.setUint32(4, 0);
  return scratch.getFloat64(0);
}

function nearestEven(value: number): number {
  const nearest = Math.round(value);
  return nearest - value === 0.5 && nearest % 2 === 1 ? nearest - 1 : nearest;
}

const isNegative = (value: number) => value < 0 || Object.is(value, -0);

/** The distance between the format's values around a magnitude. */
function spacing(format: FloatFormat, size: number): number {
  return powerOfTwo(binade(Math.max(size, format.minNormal)) - format.mantissaBits);
}

/** The magnitude that stands for every one too large for the format. */
export function overflowValue(format: FloatFormat, overflow: Overflow): number {
  if (overflow === "saturate" || format.specials === "none") return format.max;
  return format.specials === "ieee" ? Infinity : NaN;
}

/** The format's nearest value, ties to even. */
export function round(format: FloatFormat, value: number, overflow: Overflow): number {
  return roundWith(nearestEven, format, value, overflow);
}

/**
 * One of the value's two neighbours, the nearer being likelier, so that the mean is the value.
 * `uniform` lies in [0, 1).
 */
export function roundStochastically(
  format: FloatFormat,
  value: number,
  overflow: Overflow,
  uniform: number,
): number {
  const toWhole = (steps: number) => Math.floor(steps) + (uniform < steps % 1 ? 1 : 0);
  return roundWith(toWhole, format, value, overflow);
}

/**
 * The random number for the value at `index`. It is a hash (MurmurHash3's last step) and not a
 * stream, so chunks and threads cannot change a result.
 */
export function uniformAt(seed: number, index: number): number {
  let x = (index + Math.imul(seed, 0x9e3779b9)) | 0;
  x = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
  x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
  return ((x ^ (x >>> 16)) >>> 8) / 2 ** 24;
}

function roundWith(
  toWhole: (steps: number) => number,
  format: FloatFormat,
  value: number,
  overflow: Overflow,
): number {
  if (Number.isNaN(value) || (format.specials === "scale" && value <= 0)) return NaN;
  let size = Math.abs(value);
  if (size !== Infinity) {
    const step = spacing(format, size);
    size = toWhole(size / step) * step;
  }
  if (size > format.max) size = overflowValue(format, overflow);
  if (size === 0 && format.specials === "scale") return format.minNormal;
  if (size === 0 && format.specials === "fnuz") return 0;
  return isNegative(value) ? -size : size;
}

/** The bits of the format's nearest value. */
export function encode(format: FloatFormat, value: number, overflow: Overflow): number {
  const rounded = round(format, value, overflow);
  if (Number.isNaN(rounded)) return nanCode(format);
  if (format.specials === "scale") return binade(rounded) + format.bias;

  const perBinade = 2 ** format.mantissaBits;
  const sign = isNegative(rounded) ? 2 ** (format.bits - 1) : 0;
  const size = Math.abs(rounded);
  if (size === Infinity) return sign + (2 ** format.exponentBits - 1) * perBinade;
  // A normal value's leading 1 carries into the exponent field, so subnormals need no own case.
  const binadesBelow = binade(Math.max(size, format.minNormal)) + format.bias - 1;
  return sign + binadesBelow * perBinade + size / spacing(format, size);
}

function nanCode({ name, bits, specials }: FloatFormat): number {
  if (specials === "none") {
    throw new Failure("no-nan-code", `${name} has no code for NaN. Choose a format that has one.`);
  }
  if (specials === "scale") return 2 ** bits - 1;
  return 2 ** (bits - 1) - (specials === "fnuz" ? 0 : 1);
}

export function decode(format: FloatFormat, code: number): number {
  const { bits, exponentBits, mantissaBits, bias, specials } = format;
  if (specials === "scale") return code === nanCode(format) ? NaN : 2 ** (code - bias);

  const signBit = powerOfTwo(bits - 1);
  const sign = code >= signBit ? -1 : 1;
  const unsigned = code % signBit;
  const perBinade = powerOfTwo(mantissaBits);
  const exponent = Math.floor(unsigned / perBinade);
  const fraction = (unsigned % perBinade) / perBinade;

  if (specials === "fnuz" && code === signBit) return NaN;
  if (specials === "fn" && unsigned === signBit - 1) return NaN;
  if (specials === "ieee" && exponent === powerOfTwo(exponentBits) - 1) {
    return fraction === 0 ? sign * Infinity : NaN;
  }
  if (exponent === 0) return sign * fraction * format.minNormal;
  return sign * (1 + fraction) * powerOfTwo(exponent - bias);
}
