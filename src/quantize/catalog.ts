import { Failure } from "../failure";
import type { Recipe, RecipeFamily } from "./recipe";
import { cast } from "./recipes/cast";
import { rowwise } from "./recipes/rowwise";
import { tensorwise } from "./recipes/tensorwise";

const FAMILIES: RecipeFamily[] = [cast, tensorwise, rowwise];

export const RECIPES: readonly Recipe[] = FAMILIES.flatMap(({ formats, create }) =>
  formats.map(create),
);

export const DEFAULT_RECIPES: readonly string[] = [
  "cast:bfloat16",
  "cast:float16",
  "tensorwise:float8_e4m3fn",
  "rowwise:float8_e4m3fn",
  "tensorwise:float8_e5m2",
  "rowwise:float8_e5m2",
];

export function recipeNamed(name: string): Recipe {
  const recipe = RECIPES.find((candidate) => candidate.name === name);
  if (recipe) return recipe;
  const names = RECIPES.map((known) => known.name);
  const sameFamily = names.filter((known) => known.startsWith(`${name.split(":")[0]}:`));
  const choices = (sameFamily.length > 0 ? sameFamily : names).join(", ");
  throw new Failure("unknown-recipe", `There is no recipe "${name}". Choose from: ${choices}.`);
}
