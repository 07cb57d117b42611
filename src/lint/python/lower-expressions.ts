import type { SyntaxNode } from "@lezer/common";
import type { Span } from "../rule";
import type { Entry, Expression, Iteration, Parameter, Statement } from "./ast";
import type { Made } from "./function-cache";
import { childrenOf, insideBrackets, named, splitAt } from "./nodes";

const MISSING: Expression = { kind: "other", parts: [], from: 0, to: 0 };

/** Turns the parser's expression nodes into those of `ast.ts`. */
export class ExpressionLowering {
  readonly made: Made = { nodes: [], mentioned: new Set() };

  constructor(readonly text: string) {}

  source(node: Span | undefined): string {
    return node ? this.text.slice(node.from, node.to) : "";
  }

  /** Every node with a span goes through here, so that it can be moved after an edit. */
  note<Node extends Span>(node: Node): Node {
    this.made.nodes.push(node);
    return node;
  }

  one(node: SyntaxNode | undefined): Expression {
    if (!node) return MISSING;
    if (node.name === "ParenthesizedExpression") return this.one(insideBrackets(node).at(-1));
    return this.note(this.expression(node));
  }

  private expression(node: SyntaxNode): Expression {
    const { from, to } = node;
    switch (node.name) {
      case "VariableName": {
        const name = this.mention(node);
        // See grammar-gaps.ts.
        return name === "yield"
          ? { kind: name, parts: [], from, to }
          : { kind: "name", name, from, to };
      }
      case "Number": {
        const value = Number(this.source(node).replaceAll("_", ""));
        // An imaginary number.
        if (Number.isNaN(value)) return { kind: "other", parts: [], from, to };
        return { kind: "literal", value, from, to };
      }
      case "String":
        return { kind: "literal", value: unquoted(this.source(node)), from, to };
      case "Boolean":
        return { kind: "literal", value: this.source(node) === "True", from, to };
      case "None":
        return { kind: "literal", value: null, from, to };
      case "TupleExpression":
      case "ArrayExpression":
      case "SetExpression":
        return { kind: "sequence", items: this.entries(insideBrackets(node)), from, to };
      case "DictionaryExpression":
        return { kind: "dictionary", items: this.entries(insideBrackets(node)), from, to };
      case "ComprehensionExpression":
      case "ArrayComprehensionExpression":
      case "SetComprehensionExpression":
      case "DictionaryComprehensionExpression":
        return this.comprehension(insideBrackets(node), node);
      default:
        return this.compound(node, childrenOf(node));
    }
  }

  /** `a`, or the tuple `a, b` that has no brackets. */
  row(nodes: SyntaxNode[]): Expression {
    const [first] = nodes;
    if (!first || nodes.length === 1) return this.one(first);
    const { to } = nodes.at(-1) ?? first;
    return this.note({ kind: "sequence", items: this.entries(nodes), from: first.from, to });
  }

  entries(nodes: SyntaxNode[]): Entry[] {
    const [first] = nodes;
    if (first && named(nodes, "for"))
      return [{ value: this.note(this.comprehension(nodes, first)) }];
    return splitAt(nodes, ",").map((run) => {
      const [head, separator] = run;
      const value = this.one(run.at(-1));
      if (head?.name === "*" || head?.name === "**") return { spread: true, value };
      if (separator?.name === "AssignOp") return { key: this.source(head), value };
      return head?.name === "String" && separator
        ? { key: unquoted(this.source(head)), value }
        : { value };
    });
  }

  parameters(list: SyntaxNode | undefined): Parameter[] {
    return splitAt(insideBrackets(list), ",").map((run) => {
      const annotation = childrenOf(named(run, "TypeDef")).at(-1);
      return {
        name: this.source(named(run, "VariableName")),
        rest: run[0]?.name !== "VariableName",
        fallback: named(run, "AssignOp") && this.one(run.at(-1)),
        annotation:
          annotation?.name === "MemberExpression" || annotation?.name === "VariableName"
            ? this.one(annotation)
            : undefined,
      };
    });
  }

  private compound(node: SyntaxNode, children: SyntaxNode[]): Expression {
    const { from, to } = node;
    const [first, second, third] = children;
    switch (node.name) {
      case "MemberExpression": {
        const owner = this.one(first);
        return second?.name === "Subscript"
          ? { kind: "subscript", owner, index: this.row(insideBrackets(second)), from, to }
          : { kind: "attribute", owner, name: this.mention(third), from, to };
      }
      case "CallExpression": {
        const args = this.entries(insideBrackets(second));
        return { kind: "call", callee: this.one(first), args, from, to };
      }
      case "UnaryExpression": {
        const operands = [this.one(second)];
        return { kind: "operation", operator: this.source(first), operands, from, to };
      }
      case "BinaryExpression": {
        const words = children.slice(1, -1).map((word) => this.source(word));
        const operands = [this.one(first), this.one(children.at(-1))];
        return { kind: "operation", operator: words.join(" "), operands, from, to };
      }
      case "ConditionalExpression": {
        const arms = { ifTrue: this.one(first), ifFalse: this.one(children[4]) };
        return { kind: "conditional", test: this.one(third), ...arms, from, to };
      }
      case "NamedExpression":
        return { kind: "walrus", target: this.one(first), value: this.one(third), from, to };
      case "LambdaExpression": {
        const value = this.one(children.at(-1));
        const body = [this.note<Statement>({ kind: "exit", how: "return", value, from, to })];
        const definition = { name: "", parameters: this.parameters(second), decorators: [], body };
        return { kind: "lambda", definition, from, to };
      }
      default: {
        const inner = children.filter(
          ({ type }) => type.is("Expression") || type.name === "FormatReplacement",
        );
        const kind = node.name.startsWith("Yield") ? "yield" : "other";
        return { kind, parts: inner.map((part) => this.one(part)), from, to };
      }
    }
  }

  private comprehension(nodes: SyntaxNode[], { from, to }: Span): Expression {
    const [item, ...clauses] = splitAt(nodes, "for");
    const loops = clauses.map((clause): Iteration => {
      const [target = [], rest] = splitAt(clause, "in");
      return { target: this.row(target), iterable: this.one(rest?.[0]) };
    });
    return { kind: "comprehension", item: this.one(item?.at(-1)), loops, from, to };
  }

  private mention(node: SyntaxNode | undefined): string {
    const name = this.source(node);
    this.made.mentioned.add(name);
    return name;
  }
}

/** Escapes stay as written: the rules only compare short words such as "cuda". */
function unquoted(literal: string): string {
  return literal.slice(literal.search(/["']/) + 1, -1);
}
