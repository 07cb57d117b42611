import { expect, test } from "vitest";
import { adviseOn } from "../../src/quantize/layer/advice";
import { captureLayers, expectTorchaosErrors } from "../quantize/products";

const folder = captureLayers("distilgpt2");

test.each(["c_attn", "c_fc", "c_proj"])("the transposed Conv1D %s has torchao's errors", (name) => {
  const ranking = expectTorchaosErrors(folder, name, 0.5);
  expect(ranking.isLinear).toBe(false);
  expect(adviseOn(ranking).configuration).toContain(name);
});
