import { expect, test } from "vitest";
import { DTYPES } from "../../src/numeric/dtypes";
import { E4M3FN } from "../../src/numeric/formats";
import { uniformAt } from "../../src/numeric/rounding";
import type { Tensor } from "../../src/numeric/tensor";
import {
  defaultRecipes,
  RECIPE_NAMES,
  recipeNamed,
  recipesNamed,
} from "../../src/quantize/catalog";
import { checkShare, checkTensor, finishCheck } from "../../src/quantize/check";
import { explain } from "../../src/quantize/explain";
import { portsOf } from "../../src/quantize/portability";
import type { RecipeOptions } from "../../src/quantize/recipe";
import { floats, kernels, noProgress, tensorOf } from "../numeric/tensors";

const check = (tensor: Tensor, names: readonly string[], options?: RecipeOptions) =>
  checkTensor(kernels, tensor, recipesNamed(names, options), noProgress);
const noise = (count: number) =>
  Float32Array.from({ length: count }, (_, i) => uniformAt(1, i) - 0.5);

test.each([8, 100])("counting codes in two shares equals streaming, over %i binades", (binades) => {
  const values = noise(2 ** 20).map((x, i) => x * 2 ** -((i >> 10) % binades));
  values.set([NaN, Infinity, 0], 5000);
  const codes = Uint16Array.from(new Uint32Array(values.buffer), (bits) => bits >>> 16);
  const wide = tensorOf(
    DTYPES.float32,
    Uint32Array.from(codes, (code) => code << 16),
    [1024, 1024],
  );
  const narrow = tensorOf(DTYPES.bfloat16, codes, [1024, 1024]);
  const recipes = recipesNamed(defaultRecipes());
  const shares = [0, 1].map((index) =>
    checkShare(kernels, narrow, recipes, { index, of: 2 }, noProgress),
  );
  const { results, statistics } = finishCheck(shares, recipes);
  const streamed = check(wide, defaultRecipes());
  const sum = expect.closeTo(streamed.statistics.sum, 9);
  expect(statistics).toMatchObject({ nan: 1, inf: 1, zeros: streamed.statistics.zeros, sum });
  for (const { sqnrDb, bias, caveats, ...exact } of streamed.results) {
    expect(results.find(({ recipe }) => recipe === exact.recipe)).toMatchObject({
      ...exact,
      sqnrDb: expect.closeTo(sqnrDb, 6),
      bias: expect.closeTo(bias, 9),
    });
  }
});

test("every recipe holds zeros exactly, and on a scalar runs or gives its reason", () => {
  const zeros = check(floats(new Float32Array(512), [8, 64]), RECIPE_NAMES, {
    offsets: [8],
    amaxHistory: [0],
  });
  expect(zeros.results.map(({ sqnrDb }) => sqnrDb)).toEqual(RECIPE_NAMES.map(() => Infinity));
  const { results, skipped } = check(floats([0.3], []), RECIPE_NAMES);
  expect(results.every(({ sqnrDb }) => sqnrDb > 0)).toBe(true);
  expect(skipped.find(({ recipe }) => recipe === "nvfp4")?.reason).toContain("multiple of 16");
});

test("DeepSpeed turns zeros into non-zeros, and the result says so", () => {
  const [result] = check(floats(Array(512).fill(480).fill(0, 500)), ["deepspeed:fp8"]).results;
  expect(result).toMatchObject({ worstError: 2, underflow: 0 });
  expect(result?.caveats[0]).toMatch(/12 exact zeros.*1\/240/);
});

test("delayed scaling clips a spike, and an Inf in the history freezes its scale", () => {
  const [result] = check(floats([1, 8]), ["delayed:float8_e4m3fn"], {
    amaxHistory: [2, Infinity, 8],
  }).results;
  expect(result).toMatchObject({ saturation: 0.5, worstError: 6, scale: { min: 224 } });
});

test("stochastic rounding removes the bias of rounding to nearest", () => {
  const bias = (seed?: number) =>
    check(floats(Array(40000).fill(1.1)), ["cast:float4_e2m1fn"], { seed }).results[0]?.bias;
  expect(bias()).toBeCloseTo(-1 / 11, 6);
  expect(bias(3)).toBeCloseTo(0, 2);
  expect(bias(3)).not.toBe(bias(4));
});

test("the heat map adds up to the measures, and names the row that underflows", () => {
  const tensor = floats(
    noise(100 * 70).map((x, i) => (Math.floor(i / 70) === 41 ? x * 1e-7 : x)),
    [100, 70],
  );
  const name = "tensorwise:float8_e4m3fn";
  const { heatMap, culprits } = explain(kernels, tensor, recipeNamed(name), noProgress);
  const sum = (key: "noise" | "energy") =>
    heatMap.cells.reduce((total, cell) => total + cell[key], 0);
  expect(10 * Math.log10(sum("energy") / sum("noise"))).toBeCloseTo(
    check(tensor, [name]).results[0]?.sqnrDb ?? NaN,
    5,
  );
  expect(culprits).toMatchObject([{ cause: "flushed", kind: "row", rows: [41, 42] }]);
});

test("every e4m3fn byte converts to MI300 exactly, though copies and casts do not", () => {
  expect(portsOf(E4M3FN, Array(256).fill(1))).toMatchObject([
    {
      hardware: "MI300",
      copied: { lost: 1, factor: 0.5 },
      cast: { lost: 14 },
      converted: { changed: 0 },
    },
    {
      hardware: "Gaudi2",
      copied: { lost: 14, factor: 1 },
      converted: { scaleFactor: 2, changed: 16 },
    },
  ]);
});
