// What happens when fp8 bytes move between accelerators that read them differently.
import { E4M3, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, type FloatFormat } from "../numeric/formats";
import { decode, encode } from "../numeric/rounding";
import { counted } from "../protocol/format";

/** Each family of hardware, with its e4m3 and its e5m2. */
const HARDWARE = [
  { name: "NVIDIA", formats: [E4M3FN, E5M2] },
  { name: "MI300", formats: [E4M3FNUZ, E5M2FNUZ] },
  { name: "Gaudi2", formats: [E4M3, E5M2] },
];

export interface Port {
  hardware: string;
  format: string;
  /** Copying the bytes: finite values that become NaN or Inf, and the factor on all the others. */
  copied: { lost: number; factor: number };
  /** Casting the values: those that become NaN or Inf. */
  cast: { lost: number };
  /** The right way: what to multiply the dequantizing scale by, and the values that then change. */
  converted: { scaleFactor: number; changed: number };
}

export function isPortable(format: FloatFormat): boolean {
  return HARDWARE.some(({ formats }) => formats.some(({ name }) => name === format.name));
}

/** Halving is needed exactly when the target's range is the smaller, or its bias the greater. */
function scaleFactor(from: FloatFormat, to: FloatFormat): number {
  return to.max < from.max || to.bias > from.bias ? 2 : 1;
}

/** The byte for the target. Its dequantizing scale must be multiplied by `Port.converted.scaleFactor`. */
function convertCode(code: number, from: FloatFormat, to: FloatFormat): number {
  return encode(to, decode(from, code) / scaleFactor(from, to), "non-finite");
}

/** `counts` says how often each of the 256 bytes occurs. */
export function portsOf(from: FloatFormat, counts: ArrayLike<number>): Port[] {
  const countWhere = (test: (value: number, code: number) => boolean) => {
    let total = 0;
    for (let code = 0; code < 256; code++) {
      const value = decode(from, code);
      if (Number.isFinite(value) && test(value, code)) total += counts[code] as number;
    }
    return total;
  };
  return HARDWARE.flatMap(({ name, formats }) => {
    const to = formats.find(({ exponentBits }) => exponentBits === from.exponentBits);
    if (!to || to.name === from.name) return [];
    const factor = scaleFactor(from, to);
    return {
      hardware: name,
      format: to.name,
      copied: {
        lost: countWhere((_, code) => !Number.isFinite(decode(to, code))),
        factor: 2 ** (from.bias - to.bias),
      },
      cast: {
        lost: countWhere((value) => !Number.isFinite(decode(to, encode(to, value, "non-finite")))),
      },
      converted: {
        scaleFactor: factor,
        changed: countWhere(
          (value, code) => decode(to, convertCode(code, from, to)) * factor !== value,
        ),
      },
    };
  });
}

/** Three sentences: for copying the bytes, for casting the values, and the right conversion. */
export function describePort({ format, copied, cast, converted }: Port) {
  const lose = (lost: number) => `turns ${counted(lost, "value")} into NaN or Inf`;
  const effects = [
    copied.factor !== 1 && `${copied.factor < 1 ? "halves" : "doubles"} every value`,
    copied.lost > 0 && lose(copied.lost),
  ].filter(Boolean);
  const rescale = "and double the dequantizing scale (or halve a torchao multiplier)";
  let method = `Cast the values to ${format}, and keep the scale`;
  if (converted.scaleFactor !== 1) {
    method =
      copied.factor < 1
        ? `Rewrite byte 0x80 as 0x00, view the bytes as ${format}, ${rescale}`
        : `Halve the values, cast them to ${format}, ${rescale}`;
  }
  const cost =
    converted.changed === 0
      ? "No value changes"
      : `That rounds ${counted(converted.changed, "value")} at the bottom of the range`;
  return {
    copy: `Copying the bytes ${effects.join(" and ") || "is harmless here"}.`,
    cast: `Casting the values ${cast.lost > 0 ? lose(cast.lost) : "loses none to NaN or Inf"}.`,
    convert: `${method}. ${cost}.`,
  };
}
