// The fast paths against plain arithmetic.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { tensorNamed } from "../../src/checkpoint/checkpoint";
import { Grid } from "../../src/checkpoint/diff/grid";
import { openCheckpoint } from "../../src/checkpoint/open";
import { cellsAround, pictureOf } from "../../src/checkpoint/picture";
import { checkpointsAmong } from "../../src/checkpoint/saves";
import { dequantized, pairScales, type Scaled } from "../../src/checkpoint/scales";
import { memorySource } from "../../src/checkpoint/source";
import { loadBfloat16Kernel } from "../../src/node/tensors/bfloat16-kernel";
import { DTYPES } from "../../src/numeric/dtypes";
import { BFLOAT16, E2M1FN, E4M3FN, FLOAT16 } from "../../src/numeric/formats";
import { decode, encode, round } from "../../src/numeric/rounding";
import { plainStatistics } from "../../src/numeric/statistics";
import { floats, kernels, noProgress, tensorOf, valuesOf } from "../numeric/tensors";
import { fixtures, root } from "../paths";

test("the bf16 kernel agrees with one value at a time", () => {
  const bfloat16 = loadBfloat16Kernel(join(root, "dist"));
  const agrees = (codes: Uint16Array) => {
    const tensor = tensorOf(DTYPES.bfloat16, codes);
    const { sum, ...exact } = plainStatistics(tensor, noProgress);
    const fast = bfloat16.statistics(kernels, tensor, noProgress);
    expect(fast).toMatchObject(exact);
    expect(Math.abs((fast.sum ?? 0) - (sum ?? 0))).toBeLessThanOrEqual(
      1e-12 * (exact.absmax ?? 0) * codes.length,
    );
  };
  fc.assert(fc.property(fc.uint16Array({ maxLength: 40 }), agrees), { seed: 1, numRuns: 500 });
  agrees(new Uint16Array(300_001));
  agrees(Uint16Array.from({ length: 300_001 }, (_, i) => (i > 200_000 ? i : i % 0x7f80)));
});

test.each([BFLOAT16, FLOAT16, E4M3FN])(
  "ULPs of $name count codes, and its grid rounds as the reference does",
  (format) => {
    const grid = Grid.of(format) as Grid;
    const code = fc.nat(encode(format, format.max, "saturate"));
    fc.assert(
      fc.property(code, code, fc.constantFrom(0, 0.25, 0.5, 0.75), (a, b, share) => {
        const [x, y] = [decode(format, a), decode(format, b)];
        expect([grid.ulps(x, y), grid.ulps(-x, y)]).toEqual([Math.abs(a - b), a + b]);
        const between = x + share * (decode(format, Math.max(a - 1, 0)) - x);
        expect(grid.roundsTo(between, y)).toBe(round(format, between, "saturate") === y);
        expect(grid.roundsTo(between, round(format, between, "saturate"))).toBe(true);
      }),
      { seed: 2, numRuns: 500 },
    );
  },
);

function scaledFile(name: string) {
  const checkpoint = openCheckpoint(
    memorySource(name, readFileSync(join(fixtures, "checkpoints", name))),
  );
  const stored = (tensor: string) => valuesOf(tensorNamed(checkpoint, tensor));
  const real = (tensor: string) =>
    valuesOf(dequantized(kernels, pairScales(checkpoint).get(tensor) as Scaled));
  const nibbles = (tensor: string) =>
    stored(tensor).flatMap((byte) => [byte & 15, byte >> 4].map((it) => decode(E2M1FN, it)));
  return { stored, real, nibbles };
}

const times = (values: number[], factor: (index: number) => number | undefined) =>
  values.map((value, index) => Math.fround(value * (factor(index) ?? NaN)));

test("fp8 weights take block and row scales, and never the input's", () => {
  const { stored, real } = scaledFile("st_fp8_block_scales.safetensors");
  for (const [name, columns] of [
    ["layers.0.down_proj.weight", 140],
    ["layers.0.up_proj.weight", 256],
  ] as const) {
    const scales = stored(`${name}_scale_inv`);
    expect(real(name)).toEqual(
      times(stored(name), (i) => scales[2 * ((i / columns) >> 7) + ((i % columns) >> 7)]),
    );
  }
  const rows = stored("layers.0.o_proj.weight_scale");
  expect(real("layers.0.o_proj.weight")).toEqual(
    times(stored("layers.0.o_proj.weight"), (i) => rows[i >> 4]),
  );
});

test("packed fp4 weights take MX scales, and NVFP4's under both namings", () => {
  const { stored, real, nibbles } = scaledFile("st_fp4_scales.safetensors");
  const at = (name: string, index = 0) => stored(name)[index] ?? NaN;
  expect(real("mx.down_proj_blocks")).toEqual(
    times(nibbles("mx.down_proj_blocks"), (i) => 2 ** (at("mx.down_proj_scales", i >> 5) - 127)),
  );
  expect(real("modelopt.weight")).toEqual(
    times(
      nibbles("modelopt.weight"),
      (i) => at("modelopt.weight_scale", i >> 4) * at("modelopt.weight_scale_2"),
    ),
  );
  expect(real("ct.weight_packed")).toEqual(
    times(
      nibbles("ct.weight_packed"),
      (i) => at("ct.weight_scale", i >> 4) / at("ct.weight_global_scale"),
    ),
  );
});

test("a picture finds the first NaN, and the grid shows its bits", () => {
  const values = Float32Array.from({ length: 200 * 300 }, (_, i) => (i % 7) - 3);
  [values[40_000], values[45_001], values[59_999]] = [-Infinity, NaN, NaN];
  const tensor = floats(values, [200, 300]);
  const { firstNan, firstInf, histogram, heat } = pictureOf(kernels, tensor, noProgress);
  expect([firstNan, firstInf, histogram.min, histogram.max]).toEqual([45_001, 40_000, -3, 3]);
  expect(histogram.counts.reduce((sum, count) => sum + count)).toBe(values.length - 3);
  expect(heat.cells.flatMap((peak, cell) => (Number.isNaN(peak) ? cell : []))).toEqual([
    72 * 96,
    96 * 96 - 1,
  ]);
  const cell = cellsAround(tensor, tensor, firstInf)
    .rows.flat()
    .find(({ index }) => index === firstInf);
  expect(cell?.bits).toEqual(["1", "11111111", "0".repeat(23)]);
});

test("a run's saved files are grouped into checkpoints", () => {
  const saved = [
    "/o/checkpoint-2/model.safetensors",
    "/o/checkpoint-2/optimizer.pt",
    "/o/step-3.pt",
    "C:\\ds\\mp_rank_00_model_states.pt",
  ];
  expect(checkpointsAmong(saved)).toEqual(["/o/checkpoint-2", "/o/step-3.pt", "C:\\ds"]);
  const cutShort = [
    "/o/checkpoint-4/model.safetensors",
    "/o/checkpoint-6/model.safetensors",
    "/o/checkpoint-6/global_step6/mp_rank_00_model_states.pt",
  ];
  expect(checkpointsAmong(cutShort)).toEqual(["/o/checkpoint-4", "/o/checkpoint-6"]);
});
