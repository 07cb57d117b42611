import { expect, test } from "vitest";
import { adviseOn } from "../../src/quantize/layer/advice";
import { LINEAR_PLANS } from "../../src/quantize/layer/plans";
import type { LayerRanking } from "../../src/quantize/layer/rank";

/** A layer whose weight gradient has these errors, in percent, under each recipe. */
function layerWith(errors: Record<string, number>, recipe?: string): LayerRanking {
  const results = LINEAR_PLANS.filter(({ name }) => name in errors).map(({ name, label }) => {
    const sqnrDb = -20 * Math.log10((errors[name] as number) / 100);
    const products = { output: 40, inputGradient: 40, weightGradient: sqnrDb };
    return { recipe: name, label, sqnrDb, products, obstacles: [] };
  });
  const map = { name: "weight", tokens: 16, inputs: 16, outputs: 16, results, notes: [] };
  return { module: "a", class: "Linear", isLinear: true, recipe, maps: [map], routing: [] };
}

test.each([
  [6.16, 4, "ok", "tensorwise", /6.16% error.*the fastest float8 recipe within the usual 7% error/],
  [9, 4, "ok", "rowwise", /within the usual 7% error. The faster fp8 tensorwise leaves 9% error/],
  [20, 8, "warning", "rowwise", /over the usual 7% but within the limit of 10%/],
  [20, 12, "error", undefined, /even fp8 rowwise leaves 12% error.*the limit is 10%/],
])("advice on %s and %s percent gives its limit and its reason", (...args) => {
  const [tensorwise, rowwise, severity, recipe, sentence] = args;
  const advice = adviseOn(layerWith({ tensorwise, rowwise }));
  expect([advice.severity, advice.recipe]).toEqual([severity, recipe]);
  expect(advice.sentence).toMatch(sentence);
});

test("the recipe that a layer runs is known by the probe's id, and told in words", () => {
  const layer = layerWith({ tensorwise: 20, rowwise_with_gw_hp: 3 }, "fp8 rowwise_with_gw_hp");
  expect(adviseOn(layer).sentence).toMatch(
    /^It already runs fp8 rowwise \(weight gradient unquantized\), with 3% error.*That is the fastest/,
  );
});
