import { shortDtype } from "../../protocol/format";
import type { RecipeFamily } from "../recipe";
import { amaxToScale, TORCHAO_FORMATS } from "../torchao";

/** torchao's tensorwise scaling: one scale for the whole tensor. */
export const tensorwise: RecipeFamily = {
  formats: TORCHAO_FORMATS,
  create: (format) => ({
    name: `tensorwise:${format.name}`,
    label: `${shortDtype(format.name)} tensorwise`,
    format,
    overflow: "saturate",
    onNonFinite: (worst) =>
      `The scale becomes ${worst === "NaN" ? "NaN" : "0"}, and the whole tensor reads back as NaN.`,
    scaler({ amax }) {
      const scales = { index: 0, values: Float32Array.of(amaxToScale(format, amax)) };
      return { count: 1, scalesOf: () => scales };
    },
  }),
};
