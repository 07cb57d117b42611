import { type Tree, TreeFragment } from "@lezer/common";
import { parser } from "@lezer/python";
import { lineAround, textOf } from "../lines";
import type { Span } from "../rule";
import type { Module } from "./ast";
import { FunctionCache } from "./function-cache";
import { withinGrammar } from "./grammar-gaps";
import { lowerModule } from "./lower-statements";
import { errorsIn } from "./nodes";

interface Parse {
  source: string;
  tree: Tree;
  errors: number;
}

/** One version of a Python file. Half-typed code parses too, as far as it goes. */
export class PythonSyntax {
  private readonly tree: Tree;
  private readonly functions: FunctionCache;
  /**
   * The version whose parts the next parse reuses. One that was made while a line was half typed
   * will not do: its blocks may nest wrongly, and would stay so after the line is finished.
   */
  private readonly base: Parse;

  /** With `earlier`, only the part that changed is parsed again. */
  constructor(
    readonly text: string,
    earlier?: PythonSyntax,
  ) {
    const source = withinGrammar(text);
    const base = earlier?.base;
    let latest = parse(source, base);
    // The base itself was half typed.
    if (base && latest.errors < base.errors) latest = parse(source);
    this.tree = latest.tree;
    this.base = base && latest.errors > base.errors ? base : latest;
    this.functions = earlier?.functions ?? new FunctionCache();
  }

  /** Valid until this is called again, on this version or a later one. */
  module(): Module {
    return lowerModule(this.tree.topNode, this.text, this.functions);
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

function parse(source: string, base?: Parse): Parse {
  const reusable =
    base &&
    TreeFragment.applyChanges(TreeFragment.addTree(base.tree), [
      changeBetween(base.source, source),
    ]);
  const tree = parser.parse(source, reusable);
  return { source, tree, errors: errorsIn(tree) };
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
  const from = codeLineAbove(before, head);
  return { fromA: from, toA, fromB: from, toB };
}

/**
 * A block ends where the next line of code is indented less, so a change to that line must count
 * as a change to the block's last line too. Lezer would reuse the block as it was.
 */
function codeLineAbove(text: string, offset: number): number {
  let line = lineAround(text, offset);
  while (line.from > 0) {
    line = lineAround(text, line.from - 1);
    if (/^\s*[^#\s]/.test(textOf(text, line))) break;
  }
  return line.from;
}
