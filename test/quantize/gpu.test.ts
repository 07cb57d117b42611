// Against answers that cuda_oracle.py got from a real GPU.
import { join } from "node:path";
import { expect, test } from "vitest";
import { fixtures } from "../paths";
import { expectSameBits, openFile } from "./dumped";
import { expectTorchaosErrors } from "./products";

const folder = join(fixtures, "vectors", "hopper");
const vectors = openFile(join(folder, "codes.safetensors"));
const cases = vectors.tensors
  .map(({ name }) => name.split("/") as [string, string, string?])
  .filter(([, , part]) => part === "codes");

test.each(cases)("%s on %s gives the GPU's bits", (recipe, input) => {
  expectSameBits(vectors, recipe, input);
});

test("every stored vector is among the cases", () => expect(cases).toHaveLength(45));

test("the three products have the errors of fp8 tensor cores", () => {
  expectTorchaosErrors(folder, "linear", 0.05);
});
