import { readFileSync } from "node:fs";
import { expect } from "vitest";
import { diffCheckpoints } from "../../src/checkpoint/diff/diff";
import { withCheckpoint } from "../../src/node/tensors/location";
import { kernels, noProgress } from "../numeric/tensors";

export function compare(a: string, b: string) {
  const { tensors, summary } = withCheckpoint({ path: a }, (first) =>
    withCheckpoint({ path: b }, (second) => diffCheckpoints(kernels, first, second, noProgress)),
  );
  const row = (name: string) => tensors.find((it) => it.name === name);
  const having = (...statuses: string[]) =>
    tensors.filter(({ status }) => statuses.includes(status)).map(({ name }) => name);
  return { ...summary, tensors, row, having };
}

/** Holds each weight's error to the library's own, which quantized_answers.py wrote. */
export function expectLibrarysErrors(original: string, quantized: string, within = 1e-3): void {
  const errors: Record<string, number> = JSON.parse(readFileSync(`${quantized}.errors`, "utf8"));
  const { tensors, having } = compare(original, quantized);
  expect(having("removed", "added", "shape-changed", "not-compared")).toEqual([]);
  expect(tensors.filter(({ neverMoved }) => neverMoved)).toEqual([]);
  const scaled = tensors.filter((it) => it.scaled);
  expect(scaled.map(({ name }) => name).sort()).toEqual(Object.keys(errors).sort());
  for (const { name, relativeError = NaN } of scaled)
    expect(Math.abs(relativeError / (errors[name] as number) - 1), name).toBeLessThan(within);
  expect(compare(quantized, original).having("changed", "rounded")).toHaveLength(scaled.length);
}
