import { describe, expect, test } from "vitest";
import * as formats from "../../src/numeric/formats";
import { decode, encode, round } from "../../src/numeric/rounding";
import { differences } from "./tensors";

const { E2M1FN, E4M3FN, E4M3FNUZ, E5M2, E8M0, FLOAT16, FLOAT32 } = formats;

test.each([
  [formats.BFLOAT16, 3.3895313892515355e38, 2 ** -133],
  [formats.TFLOAT32, 3.4011621342146535e38, 2 ** -136],
  [FLOAT32, 3.4028234663852886e38, 2 ** -149],
  [FLOAT16, 65504, 2 ** -24],
  [E4M3FN, 448, 2 ** -9],
  [E5M2, 57344, 2 ** -16],
  [E4M3FNUZ, 240, 2 ** -10],
  [formats.E5M2FNUZ, 57344, 2 ** -17],
  [formats.E4M3, 240, 2 ** -9],
  [formats.E2M3FN, 7.5, 0.125],
  [formats.E3M2FN, 28, 0.0625],
  [E2M1FN, 6, 0.5],
  [E8M0, 2 ** 127, 2 ** -127],
])("$0.name has its published limits", (format, max, minSubnormal) => {
  expect(format).toMatchObject({ max, minSubnormal });
});

describe.each(formats.FORMATS.filter(({ bits }) => bits <= 16))("$name", (format) => {
  test("every code but NaN's encodes back to itself", () => {
    const codes = [...Array(2 ** format.bits).keys()].filter(
      (c) => !Number.isNaN(decode(format, c)),
    );
    const again = codes.map((code) => encode(format, decode(format, code), "non-finite"));
    expect(differences(again, codes)).toEqual([]);
  });
});

test.each([
  [E4M3FN, 1.0625, "saturate", 1],
  [E4M3FN, 1.1875, "saturate", 1.25],
  [E4M3FN, 464, "non-finite", 448],
  [E4M3FN, 464.001, "non-finite", NaN],
  [E4M3FN, -Infinity, "saturate", -448],
  [E4M3FN, -(2 ** -10), "saturate", -0],
  [E4M3FNUZ, -(2 ** -11), "saturate", 0],
  [E5M2, 61440, "non-finite", Infinity],
  [FLOAT16, 65519.99, "non-finite", 65504],
  [FLOAT16, 65520, "non-finite", Infinity],
  [E2M1FN, 100, "non-finite", 6],
  [E8M0, 0, "saturate", NaN],
  [FLOAT32, 0.1, "saturate", Math.fround(0.1)],
] as const)("$0.name rounds $1 ($2) to $3", (format, value, overflow, expected) => {
  expect(round(format, value, overflow)).toBe(expected);
});

test("a format with no NaN refuses to encode one", () => {
  expect(() => encode(E2M1FN, NaN, "saturate")).toThrow("no code for NaN");
});
