import { FORMATS } from "../../numeric/formats";
import { chunksOf, pairedChunks } from "../../numeric/values";
import { SHARD } from "../layouts/file-names";
import { isParameterName } from "../roles";
import { dequantized, fits, type Scaled } from "../scales";
import { finding, naming } from "./finding";
import type { Measured, Rule, Subject } from "./subject";

const REQUANTIZE =
  "Quantize the model again from its original weights, and save the scales with it.";

export const missingScales: Rule = ({ checkpoint, tensors, scaled }) => {
  // A weight's scale may lie in the next shard.
  if (SHARD.test(checkpoint.name)) return [];
  const bare = tensors.filter(
    ({ name, role, dtype, shape }) =>
      role === "weight" &&
      /^float8_e[45]/.test(dtype.name) &&
      shape.length >= 2 &&
      isParameterName(name) &&
      !scaled.has(name),
  );
  if (bare.length === 0) return [];
  // Scaling stretches values to the top of the format. A plain cast leaves weights far below it.
  const isStretched = ({ dtype, statistics }: Measured) =>
    (statistics.absmax ?? 0) >= (FORMATS.find(({ name }) => name === dtype.name)?.max ?? 0) / 4;
  const needsThem = scaled.size > 0 || bare.some(isStretched);
  const consequence = needsThem
    ? "so the real values cannot be recovered"
    : "which is right only for a plain cast";
  const message = `There is no scale for the fp8 weight ${naming(bare)}, ${consequence}.`;
  return [
    finding(
      {
        kind: "missing-scale",
        severity: needsThem ? "error" : "warning",
        message,
        fix: REQUANTIZE,
      },
      bare,
    ),
  ];
};

export const badScales: Rule = (subject) => {
  const pairs = [...subject.scaled.values()];
  const report = (
    kind: string,
    severity: "error" | "warning",
    some: Scaled[],
    say: (names: string) => string,
  ) => {
    const weights = some.map(({ codes }) => codes);
    return some.length > 0
      ? finding({ kind, severity, message: say(naming(weights)), fix: REQUANTIZE }, weights)
      : [];
  };
  const withZeros = new Set(
    subject.tensors.filter((it) => it.statistics.zeros > 0).map((it) => it.name),
  );
  const suspects = pairs.filter(
    (pair) =>
      fits(pair) &&
      pair.factors.some((it) => it.operation !== "subtract" && withZeros.has(it.tensor.name)),
  );
  return [
    report(
      "zero-scale",
      "error",
      suspects.filter((pair) => losesValues(subject, pair)),
      (names) => `A scale of zero wipes out stored values of ${names}.`,
    ),
    report(
      "scale-shape",
      "warning",
      pairs.filter((pair) => !fits(pair)),
      (names) =>
        `The scale's shape fits no block size of ${names}, so its real values are not shown.`,
    ),
  ].flat();
};

/** A block of zeros may well have a scale of zero, and loses nothing by it. */
function losesValues({ kernels }: Subject, pair: Scaled): boolean {
  const factors = pair.factors.filter(({ operation }) => operation !== "subtract");
  const isAllZero = factors.some(({ tensor }) => {
    for (const { values } of chunksOf(kernels, tensor))
      if (values.some((it) => it !== 0)) return false;
    return true;
  });
  if (isAllZero) return true;
  for (const [stored, real] of pairedChunks(
    kernels,
    pair.codes,
    dequantized(kernels, { ...pair, factors }),
  )) {
    if (stored.some((code, i) => code !== 0 && real[i] === 0)) return true;
  }
  return false;
}
