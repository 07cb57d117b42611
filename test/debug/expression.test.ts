import fc from "fast-check";
import { expect, test } from "vitest";
import { parseConditions } from "../../src/expression/condition";
import { type Check, parseExpression } from "../../src/expression/parse";
import { limitsOf } from "../../src/expression/vocabulary";
import { Failure } from "../../src/failure";
import type { Expression } from "../../src/protocol/expression";

/** With every bracket written out. */
function written(node: Expression | Check | undefined): string {
  switch (node?.type) {
    case "binary":
      return `(${written(node.left)} ${node.op} ${written(node.right)})`;
    case "unary":
      return `${node.op}(${written(node.of)})`;
    case "statistic":
      return `${node.name}(${written(node.of)})`;
    case "check":
      return `check(${[written(node.of), ...node.filters].join(" | ")})`;
    case "tensor":
      return node.path.join("/") + node.slices.map((it) => JSON.stringify(it)).join("");
    case "variable":
      return node.name;
    default:
      return String(node?.value);
  }
}

test.each([
  ["step > 500 and underflow(grad, e4m3) > 5%", "((step > 500) and (underflow(grad) > 0.05))"],
  ["not skipped || 1 < loss <= 2", "(not(skipped) or ((1 < loss) and (loss <= 2)))"],
  ["step%10==0 && step % 4 == 0", "(((step % 10) == 0) and ((step % 4) == 0))"],
  ["100%7 - -2 * 1_000", "((100 % 7) - (-(2) * 1000))"],
  ["1.e3 + .5 + 1e-2", "((1000 + 0.5) + 0.01)"],
  ["0.1.weight", "0/1/weight"],
  ["self.blocks[2].größe.input.1", "self/blocks/2/größe/input/1"],
  ['heads["a-b"].weight[..., -1][:4:2]', 'heads/a-b/weight["...",-1][{"stop":4,"step":2}]'],
  ["loss.weight[0] > 1", "(item(loss/weight[0]) > 1)"],
  [
    "check(weight, mx:float4_e2m1fn:rceil, 'bf16')",
    "check(weight | mx:float4_e2m1fn:rceil | bf16)",
  ],
])("%s", (source, tree) => {
  expect(written(parseExpression(source))).toBe(tree);
});

test.each([
  ["step = 3", "Unexpected = (to compare, write ==) at column 6."],
  ["step", "A condition must compare something"],
  ["stpe > 3", "stpe is not a number"],
  ["output.max() > 1", "There are no methods"],
  ["underflow(grad) > 5%", "Expected a comma and a format"],
  ["underflow(grad, fp9) > 5%", 'and found "fp9" at column 17'],
  ['step == "3"', '"==" needs a number'],
  ["step and skipped", '"and" needs a comparison'],
  ["(step > 1", 'Expected ")" at the end.'],
  ["hits > 1 or nan(output) > 0", "Join hits to a statistic"],
  [`${"(".repeat(99)}1`, "nested too deeply"],
])("the condition %s is refused", (source, message) => {
  expect(() => parseConditions(source)).toThrow(message);
});

test("hit counts, in their own field or in the condition", () => {
  const counted = (condition: string, count?: string) => {
    const parsed = parseConditions(condition, count);
    return [parsed.condition, parsed.hitCondition].map(written);
  };
  expect(counted("", "3")).toEqual(["undefined", "(hits == 3)"]);
  expect(counted(" ", " % 3 ")).toEqual(["undefined", "((hits % 3) == 0)"]);
  expect(counted("hits > 2 and skipped", "<9")).toEqual(["skipped", "((hits > 2) and (hits < 9))"]);
});

test("a format's limits are where rounding turns", () => {
  expect(limitsOf("fp16")).toEqual({ flush: 2 ** -25, max: 65504, tie: 65520, tieOverflows: true });
  expect(limitsOf("e4m3")).toEqual({ flush: 2 ** -10, max: 448, tie: 464, tieOverflows: false });
});

test("any text is parsed, or refused in words", () => {
  const words = "step max check underflow e4m3 and not a 0 1.5 % ( ) [ ] , : . ... - > == ' \" 💥";
  const soup = fc.array(fc.constantFrom(...words.split(" "), " ")).map((parts) => parts.join(""));
  fc.assert(
    fc.property(fc.oneof(soup, fc.string()), (source) => {
      try {
        parseExpression(source);
      } catch (error) {
        expect(error).toBeInstanceOf(Failure);
      }
    }),
    { seed: 1, numRuns: 3000 },
  );
});
