import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { findingsOf, written } from "../checkpoint/answers";
import { expectLibrarysErrors } from "../checkpoint/comparisons";

let folder: string;
beforeAll(async () => {
  folder = await written("full/write_bitsandbytes.py");
});

const CASES = ["llama", "gpt2"].flatMap((model) =>
  ["int8", "nf4", "fp4_nested"].map((form) => [model, form]),
);

test.each(CASES)("%s in %s has the errors that bitsandbytes gives", (model, form) => {
  const quantized = join(folder, `${model}_${form}`);
  expectLibrarysErrors(join(folder, model), quantized);
  expect(findingsOf(quantized).filter((it) => it.includes("scale"))).toEqual([]);
});
