import type { FloatFormat } from "../../numeric/formats";
import { shortDtype } from "../../protocol/format";
import type { Recipe, RecipeFamily } from "../recipe";
import { amaxToScale, E4M3_FORMATS } from "../torchao";

const BLOCK = 128;

/** DeepSeek's blocks, as in torchao: 1x128 for activations and gradients, 128x128 for weights. */
export const blockwise: RecipeFamily = () =>
  E4M3_FORMATS.flatMap((format) => [recipe(format, "run"), recipe(format, "tile")]);

function recipe(format: FloatFormat, kind: "run" | "tile"): Recipe {
  const block = `${kind === "run" ? 1 : BLOCK}x${BLOCK}`;
  return {
    name: `blockwise:${format.name}:${block}`,
    label: `${shortDtype(format.name)} ${block} blocks`,
    format,
    overflow: "saturate",
    onNonFinite: () => "Every block that holds one loses its scale, and reads back as all NaN.",
    scaling: {
      grain: { kind, width: BLOCK },
      scalesFor(peaks) {
        const multipliers = peaks.map((amax) => amaxToScale(format, amax));
        // Rounded twice, so it need not equal amax / MAX.
        const inverses = multipliers.map((multiplier) => 1 / multiplier);
        return { multipliers, inverses, stored: inverses };
      },
    },
    caveats: ({ shape }) => [
      shape.slice(kind === "run" ? -1 : -2).some((size) => size % BLOCK !== 0) &&
        `${BLOCK} does not divide this shape, so the blocks at the edge are smaller. Checkpoints store them that way, but torchao's training kernels refuse it.`,
    ],
  };
}
