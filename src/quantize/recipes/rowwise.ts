import { shortDtype } from "../../protocol/format";
import type { RecipeFamily } from "../recipe";
import { amaxToScale, floorToPowerOfTwo, TORCHAO_FORMATS } from "../torchao";

/** torchao's rowwise scaling: a power-of-two scale for each run along the last dimension. */
export const rowwise: RecipeFamily = {
  formats: TORCHAO_FORMATS,
  create: (format) => ({
    name: `rowwise:${format.name}`,
    label: `${shortDtype(format.name)} rowwise`,
    format,
    overflow: "saturate",
    onNonFinite: () => "Every row that holds one loses its scale, and reads back as all NaN.",
    scaler: (survey) => ({
      count: survey.rows,
      scalesOf: (chunk) => ({
        index: chunk.row,
        values: survey.rowAmax(chunk).map((amax) => floorToPowerOfTwo(amaxToScale(format, amax))),
      }),
    }),
  }),
};
