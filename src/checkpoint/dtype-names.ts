import { Failure } from "../failure";
import { DTYPES, type Dtype } from "../numeric/dtypes";
import type { StoredTensor } from "./checkpoint";

const alias = (name: string, like: Dtype): Dtype => ({ ...like, name });

function complexOf(name: string, part: Dtype): Dtype {
  return {
    name,
    bits: 2 * part.bits,
    kind: "complex",
    read: (bytes, bit) => [
      part.read(bytes, bit) as number,
      part.read(bytes, bit + part.bits) as number,
    ],
  };
}

/** To torch, an fp4 element is a byte of two values. */
const FLOAT4_PAIRS = alias("float4_e2m1fn_x2", DTYPES.uint8);

const BY_NAME = new Map<string, Dtype>(
  [
    ...Object.values(DTYPES),
    FLOAT4_PAIRS,
    complexOf("complex32", DTYPES.float16),
    complexOf("complex128", DTYPES.float64),
    alias("qint8", DTYPES.int8),
    alias("qint32", DTYPES.int32),
    alias("bits16", DTYPES.uint16),
    ...["quint8", "bits8", "bits1x8", "bits2x4", "bits4x2"].map((it) => alias(it, DTYPES.uint8)),
    // Torch keeps each of these narrow integers in a byte of its own.
    ...[1, 2, 3, 4, 5, 6, 7].flatMap((bits) => [
      alias(`uint${bits}`, DTYPES.uint8),
      alias(`int${bits}`, DTYPES.int8),
    ]),
  ].map((dtype) => [dtype.name, dtype]),
);

export function findDtype(name: string): Dtype | undefined {
  return BY_NAME.get(name);
}

/** By torch's name. `file` is for the message. */
export function dtypeNamed(name: string, file: string): Dtype {
  const dtype = findDtype(name);
  if (dtype) return dtype;
  throw new Failure(
    "unknown-dtype",
    `${file} holds the dtype "${name}", which Ulpscope does not know. If a newer torch wrote it, update Ulpscope.`,
  );
}

/** Counts fp4 values one by one, as safetensors does. Other tensors stay as they are. */
export function unpaired(tensor: StoredTensor): StoredTensor {
  return tensor.dtype === FLOAT4_PAIRS ? asFloat4(tensor) : tensor;
}

/** Takes each byte for two fp4 values, low nibble first. */
export function asFloat4(tensor: StoredTensor): StoredTensor {
  const shape = [...tensor.shape.slice(0, -1), 2 * (tensor.shape.at(-1) ?? 1)];
  return { ...tensor, dtype: DTYPES.float4_e2m1fn, shape };
}
