// The grammar leaves most of a node's structure as a flat row of children. These cut such rows.
import { type SyntaxNode, Tree, type TreeBuffer } from "@lezer/common";

/** Without comments, and without the marks that the parser leaves where code is broken. */
export function childrenOf(node: SyntaxNode | undefined): SyntaxNode[] {
  const children: SyntaxNode[] = [];
  for (let child = node?.firstChild; child; child = child.nextSibling) {
    if (!child.type.isSkipped && !child.type.isError) children.push(child);
  }
  return children;
}

/** The children between a node's brackets. The closing one may not have been typed yet. */
export function insideBrackets(node: SyntaxNode | undefined): SyntaxNode[] {
  return childrenOf(node).filter(({ name }) => name.length > 1 || !"()[]{}".includes(name));
}

/** The non-empty runs of nodes between separators. */
export function splitAt(nodes: readonly SyntaxNode[], separator: string): SyntaxNode[][] {
  const runs: SyntaxNode[][] = [];
  let run: SyntaxNode[] = [];
  for (const node of nodes) {
    if (node.name === separator) run = [];
    else if (run.push(node) === 1) runs.push(run);
  }
  return runs;
}

export function named(nodes: readonly SyntaxNode[], name: string): SyntaxNode | undefined {
  return nodes.find((node) => node.name === name);
}

/** Lezer gives the mark for broken code this id in every grammar. */
const ERROR_TYPE = 0;
/** Versions of a file share most of their subtrees. */
const errorCounts = new WeakMap<Tree | TreeBuffer, number>();

/** How many places in it the parser could not read. */
export function errorsIn(part: Tree | TreeBuffer): number {
  let count = errorCounts.get(part);
  if (count !== undefined) return count;
  count = 0;
  if (part instanceof Tree) {
    if (part.type.isError) count++;
    for (const child of part.children) count += errorsIn(child);
  } else {
    // Each node is four numbers, and the first is its type.
    for (let at = 0; at < part.buffer.length; at += 4) if (part.buffer[at] === ERROR_TYPE) count++;
  }
  errorCounts.set(part, count);
  return count;
}
