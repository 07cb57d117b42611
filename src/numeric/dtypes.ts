import * as formats from "./formats";
import { decode } from "./rounding";

/** One stored value, exactly: 64-bit integers are bigints, complex numbers are [re, im]. */
export type Element = number | bigint | [number, number];

/** How a tensor's values are stored. All are little-endian. */
export interface Dtype {
  /** As torch names it. */
  name: string;
  bits: number;
  kind: "float" | "integer" | "complex";
  /** Reads the value that starts `bit` bits into `bytes`. */
  read(bytes: DataView, bit: number): Element;
}

function whole(
  name: string,
  bits: number,
  kind: Dtype["kind"],
  read: (bytes: DataView, at: number) => Element,
): Dtype {
  return { name, bits, kind, read: (bytes, bit) => read(bytes, bit / 8) };
}

/** A float of up to 16 bits. Those under 8 are packed low bit first, and may span two bytes. */
function narrow(format: formats.FloatFormat): Dtype {
  const { name, bits } = format;
  return {
    name,
    bits,
    kind: "float",
    read(bytes, bit) {
      const at = Math.floor(bit / 8);
      const shift = bit % 8;
      const word = shift + bits > 8 ? bytes.getUint16(at, true) : bytes.getUint8(at);
      return decode(format, (word >> shift) & (2 ** bits - 1));
    },
  };
}

export const DTYPES = {
  bool: whole("bool", 8, "integer", (bytes, at) => Math.min(bytes.getUint8(at), 1)),
  uint8: whole("uint8", 8, "integer", (bytes, at) => bytes.getUint8(at)),
  int8: whole("int8", 8, "integer", (bytes, at) => bytes.getInt8(at)),
  uint16: whole("uint16", 16, "integer", (bytes, at) => bytes.getUint16(at, true)),
  int16: whole("int16", 16, "integer", (bytes, at) => bytes.getInt16(at, true)),
  uint32: whole("uint32", 32, "integer", (bytes, at) => bytes.getUint32(at, true)),
  int32: whole("int32", 32, "integer", (bytes, at) => bytes.getInt32(at, true)),
  uint64: whole("uint64", 64, "integer", (bytes, at) => bytes.getBigUint64(at, true)),
  int64: whole("int64", 64, "integer", (bytes, at) => bytes.getBigInt64(at, true)),
  float64: whole("float64", 64, "float", (bytes, at) => bytes.getFloat64(at, true)),
  float32: whole("float32", 32, "float", (bytes, at) => bytes.getFloat32(at, true)),
  complex64: whole("complex64", 64, "complex", (bytes, at) => [
    bytes.getFloat32(at, true),
    bytes.getFloat32(at + 4, true),
  ]),
  bfloat16: narrow(formats.BFLOAT16),
  float16: narrow(formats.FLOAT16),
  float8_e4m3fn: narrow(formats.E4M3FN),
  float8_e5m2: narrow(formats.E5M2),
  float8_e4m3fnuz: narrow(formats.E4M3FNUZ),
  float8_e5m2fnuz: narrow(formats.E5M2FNUZ),
  float8_e8m0fnu: narrow(formats.E8M0),
  float6_e2m3fn: narrow(formats.E2M3FN),
  float6_e3m2fn: narrow(formats.E3M2FN),
  float4_e2m1fn: narrow(formats.E2M1FN),
} as const;
