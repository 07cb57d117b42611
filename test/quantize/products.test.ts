import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { expect, test } from "vitest";
import { adviseOn } from "../../src/quantize/layer/advice";
import { rowOfLayer } from "../../src/quantize/model/rows";
import { configurationOf } from "../../src/quantize/model/table";
import { root, venvPython } from "../paths";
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

test("under autocast the input is rounded first, and the weight is not", () => {
  expect(expectTorchaosErrors(folder, "autocast", 0.001).maps[0]?.notes).toEqual([]);
});

test("a layer that the probe sampled says so, and stays within 0.5 dB", () => {
  expect(expectTorchaosErrors(folder, "sampled", 0.5).maps[0]?.notes[0]).toContain(
    "256 of 1,024 tokens and 256 of 512 output channels",
  );
});

test("an MXFP8Linear is recognised, and has torchao's errors", () => {
  const ranking = expectTorchaosErrors(folder, "mx", 0.1);
  expect(adviseOn(ranking).sentence).toMatch(/^It already runs mxfp8, with/);
});

test("the configurations run in torchao, and convert the layers that they name", () => {
  const layers = ["small", "odd", "experts"].map((name) =>
    expectTorchaosErrors(folder, name, 0.01),
  );
  const advice = layers.map((it) => adviseOn(it));
  const whole = configurationOf({ basis: "products", rows: layers.map((it) => rowOfLayer(it)) });
  const printed = execFileSync(
    venvPython,
    [join(root, "test", "quantize", "run_configurations.py")],
    {
      input: JSON.stringify([...advice.map(({ configuration }) => configuration), whole]),
      encoding: "utf8",
      stdio: "pipe",
    },
  );
  const [small, experts] = [`fp8 ${advice[0]?.recipe}`, "fp8 MoE rowwise"];
  expect(JSON.parse(printed)).toEqual([
    { small },
    { small: "fp8 tensorwise", head: "fp8 tensorwise" },
    { experts },
    { small, experts },
  ]);
});
