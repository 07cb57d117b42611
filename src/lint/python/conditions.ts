// Arithmetic on constants, and what a condition says about the branches under it.
import { textOf } from "../lines";
import type { Constant, Expression } from "./ast";
import type { Guard } from "./trace";
import { constantOf, type Value } from "./value";

const ARITHMETIC = new Map<string, (a: number, b: number) => Constant>([
  ["+", (a, b) => a + b],
  ["-", (a, b) => a - b],
  ["*", (a, b) => a * b],
  ["/", (a, b) => a / b],
  ["//", (a, b) => Math.floor(a / b)],
  ["**", (a, b) => a ** b],
  ["<", (a, b) => a < b],
  [">", (a, b) => a > b],
  ["<=", (a, b) => a <= b],
  [">=", (a, b) => a >= b],
]);

/** The result of an operator whose operands are known well enough. */
export function fold(operator: string, operands: readonly Value[]): Constant | undefined {
  const [a, b] = operands.map(constantOf);
  if (operands.length === 1) {
    if (operator === "not" && a !== undefined) return !a;
    return operator === "-" && typeof a === "number" ? -a : undefined;
  }
  if (operator === "and" && (a === false || b === false)) return false;
  if (["==", "is", "!=", "is not"].includes(operator)) {
    const [left, right] = operands.map(comparable);
    if (left === undefined || right === undefined) return undefined;
    return (left === right) === (operator === "==" || operator === "is");
  }
  if (a === undefined || b === undefined) return undefined;
  if (operator === "and") return a && b;
  if (operator === "or") return a || b;
  const areNumbers = typeof a === "number" && typeof b === "number";
  return areNumbers ? ARITHMETIC.get(operator)?.(a, b) : undefined;
}

/** `enabled=(dtype == torch.float16)` is common enough to make dtypes comparable. */
function comparable(value: Value): Constant | undefined {
  const isDtype = value.kind === "import" && /^torch\.b?float\d+$/.test(value.path);
  return isDtype ? value.path : constantOf(value);
}

/** What is known where `test` came out as `holds`. `x`, `not x` and `x is None` share a key. */
export function guardsOf(test: Expression, holds: boolean, text: string): Guard[] {
  if (test.kind === "operation") {
    const { operator, operands } = test;
    const [left, right] = operands;
    if (left && operator === "not") return guardsOf(left, !holds, text);
    if (operator === (holds ? "and" : "or")) {
      return operands.flatMap((operand) => guardsOf(operand, holds, text));
    }
    if (left && right?.kind === "literal" && right.value === null) {
      return guardsOf(left, holds === (operator === "is not" || operator === "!="), text);
    }
    if (left && right && (operator === "==" || operator === "!=")) {
      const key = `${textOf(text, left)} == ${textOf(text, right)}`;
      return [{ key, holds: holds === (operator === "==") }];
    }
  }
  return [{ key: textOf(text, test), holds }];
}

/** An attribute may be set by code that has not been walked, so a test on one decides nothing. */
export function readsOnlyNames(test: Expression): boolean {
  if (test.kind === "operation") return test.operands.every(readsOnlyNames);
  return test.kind === "name" || test.kind === "literal";
}
