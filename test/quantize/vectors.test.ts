import { join } from "node:path";
import { expect, test } from "vitest";
import { fixtures } from "../paths";
import { expectSameBits, openFile } from "./dumped";

const vectors = openFile(join(fixtures, "vectors", "quantizers.safetensors"));
const cases = vectors.tensors
  .map(({ name }) => name.split("/") as [string, string, string?])
  .filter(([, , part]) => part === "codes");

test.each(cases)("%s on %s gives the library's bits", (recipe, input) => {
  expectSameBits(vectors, recipe, input);
});

test("every stored vector is among the cases", () => expect(cases).toHaveLength(130));
