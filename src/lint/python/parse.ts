import { type Tree, TreeFragment } from "@lezer/common";
import { parser } from "@lezer/python";
import type { Span } from "../rule";
import type { Module } from "./ast";
import { withinGrammar } from "./grammar-gaps";
import { lowerModule } from "./lower-statements";

/** One version of a Python file. Half-typed code parses too, as far as it goes. */
export class PythonSyntax {
  private readonly parsed: string;
  private readonly tree: Tree;

  /** With `earlier`, only the part that changed is parsed again. */
  constructor(
    readonly text: string,
    earlier?: PythonSyntax,
  ) {
    this.parsed = withinGrammar(text);
    const reusable =
      earlier &&
      TreeFragment.applyChanges(TreeFragment.addTree(earlier.tree), [
        changeBetween(earlier.parsed, this.parsed),
      ]);
    this.tree = parser.parse(this.parsed, reusable);
  }

  module(): Module {
    return lowerModule(this.tree.topNode, this.text);
  }

  /** The number literal that touches `offset`. Digits in a string or a comment are none. */
  numberAt(offset: number): Span | undefined {
    const touching = [this.tree.resolveInner(offset, 1), this.tree.resolveInner(offset, -1)];
    const number = touching.find(({ name }) => name === "Number");
    return number && { from: number.from, to: number.to };
  }

  /** Whether the `#` at `offset` is outside every string. */
  isComment(offset: number): boolean {
    return !this.tree.resolveInner(offset, 1).name.endsWith("String");
  }
}

function changeBetween(before: string, after: string) {
  const shorter = Math.min(before.length, after.length);
  let head = 0;
  while (head < shorter && before.charCodeAt(head) === after.charCodeAt(head)) head++;
  let toA = before.length;
  let toB = after.length;
  while (toA > head && toB > head && before.charCodeAt(toA - 1) === after.charCodeAt(toB - 1)) {
    toA--;
    toB--;
  }
  return { fromA: head, toA, fromB: head, toB };
}
