// For a process that is gone. A live one evaluates the same trees itself, in debug/expressions.py,
// and a test holds the two to the same answers.
import type { Scalar, StatisticNode } from "../protocol/expression";

/** Undefined is a value that is not known. It spreads, as NULL does in SQL. */
export type Value = number | boolean | string | undefined;
export type Variables = Readonly<Record<string, Value>>;

const OPERATORS: Record<string, (left: number, right: number) => Value> = {
  "+": (left, right) => left + right,
  "-": (left, right) => left - right,
  "*": (left, right) => left * right,
  "/": (left, right) => left / right,
  "%": modulo,
  "<": (left, right) => left < right,
  "<=": (left, right) => left <= right,
  ">": (left, right) => left > right,
  ">=": (left, right) => left >= right,
  "==": (left, right) => left === right,
  "!=": (left, right) => left !== right,
};

export function evaluateScalar(
  node: Scalar,
  variables: Variables,
  measure: (statistic: StatisticNode) => Value = () => undefined,
): Value {
  const of = (operand: Scalar) => evaluateScalar(operand, variables, measure);
  switch (node.type) {
    case "number":
    case "text":
      return node.value;
    case "variable":
      return variables[node.name];
    case "statistic":
      return measure(node);
    case "unary": {
      const value = of(node.of);
      if (value === undefined) return undefined;
      if (node.op === "not") return !value;
      return node.op === "abs" ? Math.abs(Number(value)) : -value;
    }
    case "binary":
      return apply(node.op, of(node.left), of(node.right));
  }
}

function apply(op: string, left: Value, right: Value): Value {
  const isLogical = op === "and" || op === "or";
  const decisive = op === "or";
  if (isLogical && (left === decisive || right === decisive)) return decisive;
  if (left === undefined || right === undefined) return undefined;
  if (isLogical) return !decisive;
  if (typeof left === "string" && typeof right === "string") {
    return (left === right || matchesGlob(left, right)) === (op === "==");
  }
  return OPERATORS[op]?.(Number(left), Number(right));
}

/** As in Python, the result has the divisor's sign. */
function modulo(left: number, right: number): number {
  const rest = left % right;
  if (rest === 0) return right < 0 ? -0 : 0;
  return rest < 0 === right < 0 ? rest : rest + right;
}

/** As Python's fnmatch: `*`, `?`, `[0-3]` and `[!0-3]`. */
function matchesGlob(text: string, glob: string): boolean {
  const source = glob.replace(/\[(!?)([^\]!][^\]]*)\]|\*+|\W/gu, (token, not, set?: string) => {
    if (set) return `[${not ? "^" : ""}${set.replace(/[\\^[]/g, "\\$&")}]`;
    if (token.startsWith("*")) return ".*";
    return token === "?" ? "." : `\\u{${token.codePointAt(0)?.toString(16)}}`;
  });
  try {
    return new RegExp(`^${source}$`, "su").test(text);
  } catch {
    return false; // a range that runs backwards
  }
}
