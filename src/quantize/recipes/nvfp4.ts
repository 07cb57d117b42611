import { E2M1FN, E4M3FN } from "../../numeric/formats";
import { blankScales, type RecipeFamily, type Scales, unlessRowsDivideBy } from "../recipe";

const BLOCK = 16;
const { fround } = Math;

/** NVIDIA's fp4 as in torchao: an e4m3 scale for every 16 values, under one float32 scale. */
export const nvfp4: RecipeFamily = () => [
  {
    name: "nvfp4",
    label: "nvfp4",
    format: E2M1FN,
    overflow: "saturate",
    clipsByDesign: true,
    onNonFinite: () => "The global scale is lost, and the whole tensor reads back as NaN.",
    scaling: { grain: { kind: "run", width: BLOCK }, needsAmax: true, scalesFor },
    objection: unlessRowsDivideBy(BLOCK),
    caveats: (_, { absmax }) => [
      absmax === 0 &&
        "With no value but zero, torchao's global scale is 0 and its block scales are NaN. Leave the global scale out for such a tensor.",
    ],
  },
];

/** Every step is float32, and their order decides the last bit. */
function scalesFor(peaks: Float32Array, amax: number): Scales {
  const scales = blankScales(peaks.length);
  const global = fround(amax / (E4M3FN.max * E2M1FN.max));
  const reciprocal = fround(1 / global);
  for (let block = 0; block < peaks.length; block++) {
    const wanted = fround(fround((peaks[block] as number) / E2M1FN.max) / global);
    const scale = toE4m3(Math.min(Math.max(wanted, E4M3FN.minNormal), E4M3FN.max));
    scales.stored[block] = scale;
    if (amax === 0) continue;
    scales.multipliers[block] = reciprocal / scale;
    scales.inverses[block] = global * scale;
  }
  return scales;
}

/** Veltkamp's split keeps a normal value's top four bits, far faster than the reference `round`. */
function toE4m3(value: number): number {
  const spread = value * (2 ** 49 + 1);
  return spread - (spread - value);
}
