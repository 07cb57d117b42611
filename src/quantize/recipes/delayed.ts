import { E4M3FN, E5M2, FLOAT32, type FloatFormat } from "../../numeric/formats";
import { formatNumber, shortDtype } from "../../protocol/format";
import { multipliersFrom, type RecipeFamily } from "../recipe";

/** TransformerEngine's default. */
const WINDOW = 1024;

/** TransformerEngine's delayed scaling: this step's scale comes from earlier steps' amax. */
export const delayed: RecipeFamily = ({ amaxHistory }) =>
  [E4M3FN, E5M2].map((format) => {
    const scale = delayedScale(format, amaxHistory ?? []);
    const limit = format.max / scale;
    return {
      name: `delayed:${format.name}`,
      label: `${shortDtype(format.name)} delayed`,
      format,
      overflow: "saturate",
      onNonFinite: (worst) =>
        worst === "NaN"
          ? "They stay NaN, and the scale passes over them."
          : "They are clipped, and the scale freezes until they leave the history.",
      scaling: {
        grain: { kind: "tensor" },
        scalesFor: (peaks) => multipliersFrom(peaks, () => scale),
      },
      objection: () =>
        amaxHistory?.length
          ? undefined
          : "it needs the amax of earlier steps. Check a live layer, or give them as in --amax-history 3.5,4,3.8",
      caveats: (_, { absmax }) => [
        (absmax ?? 0) > limit * (1 + 2 ** -format.mantissaBits) &&
          `The history allows for values up to ${formatNumber(limit)}, and this tensor reaches ${formatNumber(absmax ?? 0)}. The scale only catches up on the next step.`,
      ],
    };
  });

/** Replays the updates, oldest first. An amax of 0 or Inf keeps the scale, which starts at 1. */
function delayedScale(format: FloatFormat, history: readonly number[]): number {
  for (let end = history.length; end > 0; end--) {
    const window = history.slice(Math.max(0, end - WINDOW), end).filter((it) => !Number.isNaN(it));
    const amax = Math.fround(Math.max(0, ...window));
    if (amax > 0 && amax < Infinity) return Math.min(Math.fround(format.max / amax), FLOAT32.max);
  }
  return 1;
}
