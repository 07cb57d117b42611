import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { DTYPES } from "../../src/numeric/dtypes";
import type { Tensor } from "../../src/numeric/tensor";
import { defaultRecipes, recipesNamed } from "../../src/quantize/catalog";
import { checkTensor } from "../../src/quantize/check";
import { inStepOrder, mostTroubled, reportOn } from "../../src/quantize/report";
import { nonFiniteEffects, verdict } from "../../src/quantize/verdict";
import { floats, kernels, noProgress, tensorOf } from "../numeric/tensors";

const DEFAULT_RECIPES = defaultRecipes().slice(0, 6);

function check(tensor: Tensor, recipes = DEFAULT_RECIPES) {
  return checkTensor(kernels, tensor, recipesNamed(recipes), noProgress);
}

const resultOf = (tensor: Tensor, recipe: string) => check(tensor, [recipe]).results[0];

test("a value saturates only if it rounds past the limit, and then ranks the cast last", () => {
  const checked = check(floats([65519, 65520, 1, 0]));
  expect(checked.results.at(-1)).toMatchObject({
    recipe: "cast:float16",
    sqnrDb: -Infinity,
    saturation: 1 / 4,
  });
  expect(verdict(checked)).toMatchObject({
    severity: "error",
    sentence: expect.stringContaining(
      "fp16 overflows on 1 value (the largest is 65520 and the limit is 65504); bf16 covers",
    ),
  });
});

test("the amax never counts as saturated in a scaled recipe", () => {
  const scaled = DEFAULT_RECIPES.filter((name) => !name.startsWith("cast"));
  fc.assert(
    fc.property(fc.float({ noNaN: true, noDefaultInfinity: true }), (amax) => {
      const { results } = check(floats([amax, amax / 3]), scaled);
      expect(results.map(({ saturation }) => saturation)).toEqual([0, 0, 0, 0]);
    }),
    { seed: 2, numRuns: 1000 },
  );
});

test("underflow is a share of the non-zero values, and a tie at the bottom goes to zero", () => {
  const tensor = floats([2 ** -25, 1.01 * 2 ** -25, 0, 0, 0]);
  expect(resultOf(tensor, "cast:float16")?.underflow).toBe(1 / 2);
  expect(verdict(check(tensor)).sentence).toContain("fp16 flushes 50% of the non-zero values");
});

test("SQNR is the same for values near 1e30, 1 and 1e-30", () => {
  const sqnr = (scale: number) =>
    resultOf(floats([1.1, -2.7, 0.3].map((value) => value * scale)), "cast:bfloat16")?.sqnrDb;
  expect(sqnr(1)).toBeGreaterThan(45);
  expect([sqnr(2 ** 100), sqnr(2 ** -100)]).toEqual([sqnr(1), sqnr(1)]);
});

test("the range of scales leaves out rows of zeros", () => {
  const rows = floats([3, 1, 0, 0, 0.5, 0.25], [3, 2]);
  expect(resultOf(rows, "rowwise:float8_e4m3fn")?.scale).toEqual({ min: 128, max: 512 });
});

test("NaN and Inf are left out of the measures, and the verdict says so", () => {
  const poisoned = check(floats([0.1, Infinity, -7.3, NaN]));
  const measures = poisoned.results.map(({ onNonFinite, ...rest }) => rest);
  expect(measures).toEqual(check(floats([0.1, -7.3])).results);
  expect(verdict(poisoned).sentence).toMatch(/1 Inf and 1 NaN.*the other 2 values/);
  expect(nonFiniteEffects(poisoned)).toContainEqual({
    recipes: expect.stringContaining("e4m3fn tensorwise"),
    effect: expect.stringContaining("whole tensor reads back as NaN"),
  });
});

test("zeros are exact in every recipe", () => {
  const checked = check(floats([0, -0, 0]));
  for (const result of checked.results) {
    expect(result).toMatchObject({ sqnrDb: Infinity, underflow: 0, saturation: 0 });
  }
  expect(verdict(checked).sentence).toContain("Every value is zero");
});

test("a scalar is one row, and float64 is read as float32", () => {
  const expected = check(floats([0.1], [1, 1])).results;
  expect(check(floats([0.1], [])).results).toEqual(expected);
  expect(check(tensorOf(DTYPES.float64, Float64Array.of(0.1))).results).toEqual(expected);
});

test.each([
  ["not-floating-point", tensorOf(DTYPES.int32, Int32Array.of(1))],
  ["not-floating-point", tensorOf(DTYPES.complex64, Float32Array.of(1, 2))],
  ["empty-tensor", floats([], [3, 0])],
  ["no-finite-values", floats([NaN, Infinity])],
  ["beyond-float32", tensorOf(DTYPES.float64, Float64Array.of(1, 1e300))],
  ["beyond-float32", tensorOf(DTYPES.float64, Float64Array.of(1, 1e-300))],
])("refuses with %s", (code, tensor) => {
  expect(() => check(tensor)).toThrow(expect.objectContaining({ code }));
});

describe("a layer", () => {
  function opensOn(layer: Record<string, number[]>) {
    const tensors = Object.entries(layer).map(([name, values]) => ({ ...floats(values), name }));
    const recipes = () => recipesNamed(defaultRecipes());
    return mostTroubled(reportOn(kernels, inStepOrder(tensors), recipes, noProgress))?.name;
  }

  test("opens on its most troubled tensor", () => {
    const healthy = { input: [1, 0.3], weight: [1, 1e-9], bias: [] };
    const overflowed = { ...healthy, "weight.grad": [1, NaN], output: [1, Infinity] };
    expect(opensOn(healthy)).toBe("weight");
    expect(opensOn({ ...healthy, output: [1e5, 1] })).toBe("output");
    expect(opensOn(overflowed)).toBe("output");
    expect(opensOn({ ...overflowed, "output.fp32": [1, 7e4] })).toBe("output.fp32");
  });
});
