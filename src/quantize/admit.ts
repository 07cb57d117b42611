// Which tensors can be checked, and with which recipes.
import { Failure } from "../failure";
import { FLOAT32 } from "../numeric/formats";
import { Kernels } from "../numeric/kernels";
import { plainStatistics } from "../numeric/statistics";
import { elementCount, type Tensor } from "../numeric/tensor";
import { formatShape } from "../protocol/format";
import type { Recipe } from "./recipe";

export interface Skipped {
  recipe: string;
  label: string;
  /** A clause that gives the cause, and a sentence that gives the way out. */
  reason: string;
}

/** Sets aside the recipes that cannot take the tensor. Throws if that leaves none. */
export function admit(
  tensor: Tensor,
  recipes: readonly Recipe[],
): { fitting: Recipe[]; skipped: Skipped[] } {
  requireFloats(tensor);
  if (!Kernels.loadsExactly(tensor.dtype)) requireFloat32Range(tensor);

  const fitting: Recipe[] = [];
  const skipped: Skipped[] = [];
  for (const recipe of recipes) {
    const reason = recipe.objection?.(tensor);
    if (reason) skipped.push({ recipe: recipe.name, label: recipe.label, reason: `${reason}.` });
    else fitting.push(recipe);
  }
  const [first] = skipped;
  if (first && fitting.length === 0) {
    throw new Failure(
      "recipe-does-not-fit",
      `${first.recipe} cannot take "${tensor.name}": ${first.reason}`,
    );
  }
  return { fitting, skipped };
}

function requireFloats({ name, dtype, shape }: Tensor): void {
  if (dtype.kind !== "float") {
    throw new Failure(
      "not-floating-point",
      `"${name}" is ${dtype.name}, and recipes quantize only real floating-point values. Choose a floating-point tensor.`,
    );
  }
  if (elementCount(shape) === 0) {
    throw new Failure(
      "empty-tensor",
      `"${name}" has the shape ${formatShape(shape)}, so it holds no values. Choose another tensor.`,
    );
  }
}

/** Recipes start from float32. A value lost on the way there would be missing from the counts. */
function requireFloat32Range(tensor: Tensor): void {
  const { absmax, absmin } = plainStatistics(tensor, () => {});
  if ((absmax ?? 0) > FLOAT32.max || (absmin ?? 1) < FLOAT32.minSubnormal) {
    throw new Failure(
      "beyond-float32",
      `"${tensor.name}" holds values outside the range of float32, in which the recipes work. Rescale it, or keep it in ${tensor.dtype.name}.`,
    );
  }
}
