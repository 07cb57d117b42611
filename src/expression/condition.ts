import type { BreakpointSpec } from "../protocol/debug-wire";
import type { Scalar } from "../protocol/expression";
import { binary, kindOf, parseExpression } from "./parse";
import { syntaxError } from "./tokens";

type Conditions = Pick<BreakpointSpec, "condition" | "hitCondition">;

/**
 * A checkbox has no field for a hit count, so a condition may have parts such as `and hits > 3`.
 * They are moved to the hit condition, since `hits` counts how often the other parts held.
 */
export function parseConditions(condition = "", hitCount = ""): Conditions {
  const parts = condition.trim() ? conjuncts(parseTruth(condition)) : [];
  const counting = parts.filter((part) => has(part, isHits));
  if (counting.some(readsTensors)) {
    throw syntaxError('Join hits to a statistic only with "and"');
  }
  return {
    condition: allOf(parts.filter((part) => !counting.includes(part))),
    hitCondition: allOf(hitCount.trim() ? [...counting, parseHitCount(hitCount)] : counting),
  };
}

export function readsTensors(node: Scalar | undefined): boolean {
  return node !== undefined && has(node, ({ type }) => type === "statistic");
}

export function readsLayer(node: Scalar | undefined): boolean {
  return node !== undefined && has(node, (it) => it.type === "variable" && it.name === "layer");
}

function parseTruth(source: string): Scalar {
  const tree = parseExpression(source);
  if (tree.type === "check" || tree.type === "tensor" || kindOf(tree) !== "truth") {
    throw syntaxError("A condition must compare something, as step > 500 or nan(output) > 0 does");
  }
  return tree;
}

/** As debugpy reads one: "3" is the third hit only, and "%3" every third. */
function parseHitCount(source: string): Scalar {
  const [, op = "==", count] =
    /^\s*(==?|[<>]=?|%)?\s*(\d{1,15})\s*(?:==\s*0\s*)?$/.exec(source) ?? [];
  if (count === undefined || (op === "%" && Number(count) === 0)) {
    throw syntaxError("A hit count is a whole number, alone or after ==, >, >=, <, <= or %");
  }
  return parseTruth(
    op === "%" ? `hits % ${count} == 0` : `hits ${op === "=" ? "==" : op} ${count}`,
  );
}

function conjuncts(node: Scalar): Scalar[] {
  const isBoth = node.type === "binary" && node.op === "and";
  return isBoth ? [...conjuncts(node.left), ...conjuncts(node.right)] : [node];
}

function allOf([first, ...rest]: Scalar[]): Scalar | undefined {
  return first && rest.reduce((all, part) => binary("and", all, part), first);
}

function isHits(node: Scalar): boolean {
  return node.type === "variable" && node.name === "hits";
}

function has(node: Scalar, test: (node: Scalar) => boolean): boolean {
  if (node.type === "binary") return has(node.left, test) || has(node.right, test);
  return node.type === "unary" ? has(node.of, test) : test(node);
}
