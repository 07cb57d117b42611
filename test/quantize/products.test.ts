import { expect, test } from "vitest";
import { adviseOn } from "../../src/quantize/layer/advice";
import { captureLayers, expectTorchaosErrors } from "./products";

const folder = captureLayers("seeded");

test("a small layer's errors are torchao's, and it gets a configuration", () => {
  const { configuration, recipe } = adviseOn(expectTorchaosErrors(folder, "small", 0.01));
  expect(configuration).toContain(`from_recipe_name("${recipe}")`);
});

test("widths that the kernels refuse keep a layer in high precision", () => {
  expect(adviseOn(expectTorchaosErrors(folder, "odd", 0.01)).sentence).toMatch(/Keep.*41 to 10/);
});

test("a large layer is sampled, says so, and stays within 0.5 dB", () => {
  expect(expectTorchaosErrors(folder, "large", 0.5).maps[0]?.notes[0]).toContain("sample");
});

test("grouped experts have torchao's errors, and their empty and misfit groups are named", () => {
  const ranking = expectTorchaosErrors(folder, "experts", 0.01);
  expect(ranking.maps[0]?.notes).toEqual([expect.stringContaining("1 expert got no tokens (1)")]);
  expect(adviseOn(ranking).sentence).toContain("multiple of 16, but expert 2 has 21. On a GPU");
});
