import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { expect, test } from "vitest";
import { tensorNamed } from "../../src/checkpoint/checkpoint";
import { recipeNamed } from "../../src/quantize/catalog";
import { checkTensor } from "../../src/quantize/check";
import { kernels, noProgress } from "../numeric/tensors";
import { root, scratch, venvPython } from "../paths";
import { expectSameBits, openFile } from "./dumped";

const path = join(scratch(), "oracle.safetensors");
execFileSync(venvPython, [join(root, "test", "quantize", "oracle.py"), path], { stdio: "pipe" });
const oracle = openFile(path);

test.each([...oracle.metadata].sort())("%s matches the installed libraries", (key, measures) => {
  const [recipe, input] = key.split("/") as [string, string];
  expectSameBits(oracle, recipe, input, [16, 48, 70]);

  const tensor = tensorNamed(oracle, `input/${input}`);
  const [result] = checkTensor(
    kernels,
    tensor,
    [recipeNamed(recipe, { offsets: [16, 48, 70] })],
    noProgress,
  ).results;
  const { sqnrDb, worstError, underflow, bias } = JSON.parse(measures);
  expect(result?.sqnrDb).toBeCloseTo(Number(sqnrDb), 6);
  expect(result?.worstError).toBe(Math.fround(Number(worstError)));
  expect(result?.underflow).toBeCloseTo(Number(underflow), 12);
  if (Number(sqnrDb) > -Infinity) expect(result?.bias).toBeCloseTo(Number(bias), 7);
});
