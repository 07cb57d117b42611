import { join } from "node:path";
import { expect, test } from "vitest";
import { RECIPES } from "../../src/quantize/catalog";
import { fixtures } from "../paths";
import { expectSameBits, openFile } from "./dumped";

const vectors = openFile(join(fixtures, "vectors", "quantizers.safetensors"));
const cases = vectors.tensors
  .map(({ name }) => name.split("/") as [string, string, string?])
  .filter(([recipe, , part]) => part === "codes" && RECIPES.some(({ name }) => name === recipe));

test.each(cases)("%s on %s gives the library's bits", (recipe, input) => {
  expectSameBits(vectors, recipe, input);
});

test("only the casts wider than 16 bits have no vectors", () => {
  const uncovered = RECIPES.filter(({ name }) => !cases.some(([recipe]) => recipe === name));
  expect(uncovered.map(({ name }) => name)).toEqual(["cast:float32", "cast:tfloat32"]);
});
