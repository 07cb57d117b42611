// The grammar leaves most of a node's structure as a flat row of children. These cut such rows.
import type { SyntaxNode } from "@lezer/common";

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
