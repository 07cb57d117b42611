import { FORMATS, type Specials } from "../../numeric/formats";
import { shortDtype } from "../../protocol/format";
import type { RecipeFamily } from "../recipe";

const ALL_NAN = "They are stored as NaN, and the other values are unharmed.";

const ON_NON_FINITE: Record<Specials, string> = {
  ieee: "They pass through as they are, and the other values are unharmed.",
  fn: ALL_NAN,
  fnuz: ALL_NAN,
  scale: ALL_NAN,
  none: "The format has no code for them, so they pass for finite values.",
};

/** Rounding with no scale and no clamp, as in ml_dtypes and in torch's 16-bit `.to()`. */
export const cast: RecipeFamily = () =>
  FORMATS.filter(({ specials }) => specials !== "scale").map((format) => ({
    name: `cast:${format.name}`,
    label: shortDtype(format.name),
    format,
    overflow: "non-finite",
    onNonFinite: () => ON_NON_FINITE[format.specials],
  }));
