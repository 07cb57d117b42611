import { execFileSync } from "node:child_process";
import fc from "fast-check";
import { expect, test } from "vitest";
import { parseConditions } from "../../src/expression/condition";
import { evaluateScalar } from "../../src/expression/evaluate";
import { venvPython } from "../paths";

const VARIABLES = { step: 12, rank: 0, loss: 2.5, skipped: false, layer: "blocks.2.mlp[a]" };

const IN_THE_PROBE = `
import json, sys
from ulpscope.debug.expressions import evaluate
trees, variables = json.load(sys.stdin)
print(json.dumps([evaluate(tree, variables) for tree in trees]))
`;

const joined = (side: fc.Arbitrary<string>, operators: string) =>
  fc.tuple(side, fc.constantFrom(...operators.split(" ")), side).map((it) => `(${it.join(" ")})`);

const { truth } = fc.letrec<{ number: string; truth: string }>((tie) => ({
  // `grad_norm` and the statistic are not known.
  number: fc.oneof(
    { maxDepth: 3 },
    fc.constantFrom("0", "1", "3", "0.5", "step", "rank", "loss", "loss", "grad_norm", "max(x)"),
    joined(tie("number"), "+ - * / %"),
    tie("number").map((it) => `-${it}`),
    tie("number").map((it) => `abs(${it})`),
  ),
  truth: fc.oneof(
    { maxDepth: 3 },
    joined(tie("number"), "< <= > >= == !="),
    joined(tie("truth"), "and or =="),
    tie("truth").map((it) => `(not ${it})`),
    fc.constant("skipped"),
    fc
      .tuple(
        fc.constantFrom("blocks", "*", "b?ocks", "Blocks"),
        fc.constantFrom(".2.", ".[0-3].", ".[!2].", ".[3-0].", "*", "x2x", "(2)"),
        fc.constantFrom("*", "mlp", "mlp[a]", "mlp[*", "???[[]a]"),
      )
      .map((glob) => `(layer == "${glob.join("")}")`),
  ),
}));

test("a condition means the same in the editor as in the probe", () => {
  const sources = fc.sample(truth, { seed: 1, numRuns: 4000 });
  const trees = sources.flatMap((source) => parseConditions(source).condition ?? []);
  const input = JSON.stringify([trees, VARIABLES]);
  const theirs = JSON.parse(execFileSync(venvPython, ["-c", IN_THE_PROBE], { input }).toString());
  const ours = trees.map((tree) => evaluateScalar(tree, VARIABLES) ?? null);
  expect(sources.filter((_, index) => ours[index] !== theirs[index])).toEqual([]);
  expect(new Set(ours)).toEqual(new Set([true, false, null]));
});
