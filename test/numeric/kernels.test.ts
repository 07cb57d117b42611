import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { DTYPES } from "../../src/numeric/dtypes";
import { type FloatFormat, FORMATS } from "../../src/numeric/formats";
import { exponentHistogram } from "../../src/numeric/histogram";
import { Kernels } from "../../src/numeric/kernels";
import type { Target } from "../../src/numeric/quantizer";
import { decode, round, roundStochastically, uniformAt } from "../../src/numeric/rounding";
import { type Chunk, scan } from "../../src/numeric/scan";
import { plainStatistics, statistics } from "../../src/numeric/statistics";
import type { Tensor } from "../../src/numeric/tensor";
import { differences, floats, kernels, noProgress, tensorOf, valuesOf } from "./tensors";

const everyCode = Uint16Array.from({ length: 2 ** 16 }, (_, code) => code);

function eachChunk(tensor: Tensor, result: (chunk: Chunk) => Float32Array): number[] {
  return Array.from(scan(kernels, tensor, noProgress), (chunk) => Array.from(result(chunk))).flat();
}

const narrowDtypes = Object.values(DTYPES).filter(
  (it) => Kernels.loadsExactly(it) && it.bits <= 16,
);

test.each(narrowDtypes)("every $name code loads as the reference decodes it", (dtype) => {
  // Odd rows make chunks of packed values start in the middle of a byte.
  const shape = dtype.bits < 8 ? [8, 11_001] : undefined;
  const tensor = tensorOf(dtype, everyCode, shape);
  const loaded = eachChunk(tensor, () => kernels.values);
  expect(differences(loaded, valuesOf(tensor))).toEqual([]);
});

/** The midpoints between a format's neighbouring values, and the float32 on each side of them. */
function aroundTies(format: FloatFormat): number[] {
  const ties = [format.max + 2 ** (Math.floor(Math.log2(format.max)) - format.mantissaBits - 1)];
  const stride = 2 ** Math.max(0, format.bits - 16) + (format.bits > 16 ? 1 : 0);
  for (let code = 0; decode(format, code) < format.max; code += stride) {
    ties.push((decode(format, code) + decode(format, code + 1)) / 2);
  }
  const bits = Array.from(new Uint32Array(Float32Array.from(ties).buffer));
  const around = Uint32Array.from(bits.flatMap((tie) => [tie - 1, tie, tie + 1]));
  return Array.from(new Float32Array(around.buffer));
}

const unscaled = (target: Target) => (chunk: Chunk) =>
  kernels.quantizer.quantize(target, chunk, {
    width: chunk.columns,
    multipliers: Float32Array.of(1),
  }).quantized;

// Every 8-bit float is also a bf16.
const everyValue = [DTYPES.bfloat16, DTYPES.float16].flatMap((dtype) =>
  valuesOf(tensorOf(dtype, everyCode)),
);

describe.each(FORMATS.filter(({ specials }) => specials !== "scale"))("to $name", (format) => {
  const values = everyValue.concat(aroundTies(format));

  test.each(["saturate", "non-finite"] as const)("rounds as the reference does: %s", (overflow) => {
    const quantize = unscaled({ format, overflow });
    // The kernel leaves it to `encode` to drop the sign of a zero.
    const zero = format.specials === "fnuz" ? 0 : -0;
    const actual = eachChunk(floats(values), quantize).map((value) => value + zero);
    const expected = values.map((value) => round(format, value, overflow));
    expect(differences(actual, expected)).toEqual([]);
  });

  test("rounds stochastically as the reference does", () => {
    const quantize = unscaled({ format, overflow: "saturate", rounding: "stochastic", seed: 9 });
    const zero = format.specials === "fnuz" ? 0 : -0;
    const actual = eachChunk(floats(values), quantize).map((value) => value + zero);
    const expected = values.map((value, i) =>
      roundStochastically(format, value, "saturate", uniformAt(9, i)),
    );
    expect(differences(actual, expected)).toEqual([]);
  });
});

test("statistics agree with the plain loop at any length", () => {
  const value = fc.oneof(fc.float(), fc.constantFrom(0, -0, NaN, Infinity, -Infinity));
  fc.assert(
    fc.property(fc.array(value, { maxLength: 40, size: "max" }), (values) => {
      const { sum, ...counts } = statistics(kernels, floats(values), noProgress);
      const { sum: plainSum, ...plainCounts } = plainStatistics(floats(values), noProgress);
      expect(counts).toEqual(plainCounts);
      expect(sum === null).toBe(plainSum === null);
      expect(Math.abs((sum ?? 0) - (plainSum ?? 0))).toBeLessThanOrEqual(
        1e-12 * (counts.absmax ?? 0),
      );
    }),
    { seed: 1, numRuns: 500 },
  );
});

test("the histogram counts finite, non-zero values by exponent, subnormals included", () => {
  const histogram = (tensor: Tensor) => exponentHistogram(kernels, tensor, noProgress);
  expect(histogram(floats([1, -1.99, 4, 0, NaN, Infinity]))).toEqual({
    minExponent: 0,
    counts: [2, 0, 1],
  });
  expect(histogram(floats([2 ** -149, 3 * 2 ** -149]))).toEqual({
    minExponent: -149,
    counts: [1, 1],
  });
  expect(histogram(floats([0])).counts).toEqual([]);

  const subnormals = Array.from({ length: 10 }, (_, bit) => 2 * 2 ** bit);
  expect(histogram(tensorOf(DTYPES.float16, everyCode))).toEqual({
    minExponent: -24,
    counts: [...subnormals, ...Array(30).fill(2048)],
  });
});
