import { shortDtype } from "../../protocol/format";
import { multipliersFrom, type RecipeFamily } from "../recipe";
import { amaxToPowerOfTwoScale, TORCHAO_FORMATS } from "../torchao";

/** torchao's rowwise scaling: a power-of-two scale for each run along the last dimension. */
export const rowwise: RecipeFamily = () =>
  TORCHAO_FORMATS.map((format) => ({
    name: `rowwise:${format.name}`,
    label: `${shortDtype(format.name)} rowwise`,
    format,
    overflow: "saturate",
    onNonFinite: () => "Every row that holds one loses its scale, and reads back as all NaN.",
    scaling: {
      grain: { kind: "row" },
      scalesFor: (peaks) => multipliersFrom(peaks, (amax) => amaxToPowerOfTwoScale(format, amax)),
    },
  }));
