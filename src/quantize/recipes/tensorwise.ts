import { shortDtype } from "../../protocol/format";
import { multipliersFrom, type RecipeFamily } from "../recipe";
import { amaxToScale, TORCHAO_FORMATS } from "../torchao";

/** torchao's tensorwise scaling: one scale for the whole tensor. */
export const tensorwise: RecipeFamily = () =>
  TORCHAO_FORMATS.map((format) => ({
    name: `tensorwise:${format.name}`,
    label: `${shortDtype(format.name)} tensorwise`,
    format,
    overflow: "saturate",
    onNonFinite: (worst) =>
      `The scale becomes ${worst === "NaN" ? "NaN" : "0"}, and the whole tensor reads back as NaN.`,
    scaling: {
      grain: { kind: "tensor" },
      scalesFor: (peaks) => multipliersFrom(peaks, (amax) => amaxToScale(format, amax)),
    },
  }));
