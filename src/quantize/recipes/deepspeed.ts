import { DTYPES } from "../../numeric/dtypes";
import { type FloatFormat, format } from "../../numeric/formats";
import type { Statistics } from "../../numeric/statistics";
import { elementCount } from "../../numeric/tensor";
import { counted, formatNumber } from "../../protocol/format";
import { blankScales, type Layout, type RecipeFamily, type Scales } from "../recipe";

const GROUP = 512;

/** Every code is a normal number: there is no zero, subnormal, Inf or NaN. */
function softwareFormat(name: string, exponentBits: number, mantissaBits: number): FloatFormat {
  const plain = format(name, exponentBits, mantissaBits, 2 ** (exponentBits - 1) - 1, "none");
  return { ...plain, minSubnormal: plain.minNormal };
}

const FORMATS = [
  softwareFormat("fp8", 4, 3),
  softwareFormat("fp8_e5m2", 5, 2),
  softwareFormat("fp12", 4, 7),
  softwareFormat("fp6", 3, 2),
  softwareFormat("fp4", 2, 1),
];

/** DeepSpeed 0.18.9's fp_quantizer. Its rounding is in `numeric/assembly/round.ts`. */
export const deepSpeed: RecipeFamily = () =>
  FORMATS.map((format) => ({
    name: `deepspeed:${format.name}`,
    label: `DeepSpeed ${format.name.replace("_", " ")}`,
    format,
    overflow: "saturate",
    rounding: "deepspeed",
    onNonFinite: () => "The format has no code for them, so they pass for finite values.",
    scaling: {
      grain: { kind: "flat", width: GROUP },
      scalesFor: (peaks) => scalesFor(peaks, format),
    },
    objection({ shape }) {
      const tail = elementCount(shape) % GROUP;
      if (tail === 0) return undefined;
      return `it works on groups of ${GROUP} values, and would silently drop the last ${tail}. Pad the tensor`;
    },
    caveats: (tensor, statistics) => caveats(format, tensor, statistics),
  }));

function scalesFor(peaks: Float32Array, { max }: FloatFormat): Scales {
  const { multipliers, inverses } = blankScales(peaks.length);
  peaks.forEach((amax, group) => {
    // A group of zeros has the scale 0, and so reads back as zeros whatever its codes are.
    multipliers[group] = amax === 0 ? 0 : max / amax;
    inverses[group] = amax / max;
  });
  return { multipliers, inverses, stored: inverses };
}

function caveats(format: FloatFormat, { dtype, shape }: Layout, statistics: Statistics) {
  const { zeros, absmax, absmin } = statistics;
  const share = (code: number) =>
    `1/${formatNumber(format.max / code)} of their group's largest value`;
  const groups = elementCount(shape) / GROUP;
  return [
    zeros > 0 &&
      absmax !== 0 &&
      `It has no code for zero. This tensor has ${counted(zeros, "exact zero")}, and they read back as ${share(2)}, unless the whole group is zero. Keep sparse or padded tensors out of it.`,
    zeros > 0 &&
      format.bits === 12 &&
      "Each zero also sets two bits in the code of the next value.",
    absmin !== null &&
      absmin * format.max < (absmax ?? 0) * format.minNormal &&
      `It never flushes to zero: smaller values are raised to ${share(format.minNormal)}.`,
    groups % 8 !== 0 &&
      `Its CUDA kernel takes 8 groups at a time. With ${groups}, it reads and writes out of bounds.`,
    dtype !== DTYPES.bfloat16 &&
      "It accepts only bf16. These figures apply its arithmetic to the values as they are stored.",
  ];
}
