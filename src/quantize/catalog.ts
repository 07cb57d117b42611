import { Failure } from "../failure";
import type { Recipe, RecipeFamily, RecipeOptions } from "./recipe";
import { blockwise } from "./recipes/blockwise";
import { cast } from "./recipes/cast";
import { deepSpeed } from "./recipes/deepspeed";
import { delayed } from "./recipes/delayed";
import { moe } from "./recipes/moe";
import { mx } from "./recipes/mx";
import { nvfp4 } from "./recipes/nvfp4";
import { rowwise } from "./recipes/rowwise";
import { tensorwise } from "./recipes/tensorwise";

const FAMILIES: RecipeFamily[] = [
  cast,
  tensorwise,
  rowwise,
  moe,
  blockwise,
  mx,
  nvfp4,
  delayed,
  deepSpeed,
];

export const RECIPE_NAMES: readonly string[] = FAMILIES.flatMap((family) => family({})).map(
  ({ name }) => name,
);

/** The usual choice from each family. Those that lack an option, or do not fit, are left out. */
export function defaultRecipes({ offsets, amaxHistory }: RecipeOptions = {}): string[] {
  return [
    "cast:bfloat16",
    "cast:float16",
    "tensorwise:float8_e4m3fn",
    "rowwise:float8_e4m3fn",
    "tensorwise:float8_e5m2",
    "rowwise:float8_e5m2",
    ...(offsets ? ["moe:float8_e4m3fn"] : []),
    ...(amaxHistory ? ["delayed:float8_e4m3fn", "delayed:float8_e5m2"] : []),
    "blockwise:float8_e4m3fn:1x128",
    "blockwise:float8_e4m3fn:128x128",
    "mx:float8_e4m3fn:rceil",
    "mx:float4_e2m1fn:rceil",
    "nvfp4",
    "deepspeed:fp8",
  ];
}

export function recipesNamed(names: readonly string[], options: RecipeOptions = {}): Recipe[] {
  const known = new Map(FAMILIES.flatMap((family) => family(options)).map((it) => [it.name, it]));
  const { seed } = options;
  return names.map((name) => {
    const recipe = known.get(name);
    if (!recipe) throw unknownRecipe(name);
    // DeepSpeed's rounding is part of its format.
    if (seed === undefined || recipe.rounding) return recipe;
    return { ...recipe, rounding: "stochastic", seed, label: `${recipe.label}, stochastic` };
  });
}

export function recipeNamed(name: string, options?: RecipeOptions): Recipe {
  return recipesNamed([name], options)[0] as Recipe;
}

function unknownRecipe(name: string): Failure {
  const sameFamily = RECIPE_NAMES.filter((known) => known.startsWith(`${name.split(":")[0]}:`));
  const choices = (sameFamily.length > 0 ? sameFamily : RECIPE_NAMES).join(", ");
  return new Failure("unknown-recipe", `There is no recipe "${name}". Choose from: ${choices}.`);
}
