import type { SyntaxNode } from "@lezer/common";
import type { Expression, FunctionDefinition, Module, Statement, StatementOf } from "./ast";
import type { FunctionCache } from "./function-cache";
import { ExpressionLowering } from "./lower-expressions";
import { childrenOf, insideBrackets, named, splitAt } from "./nodes";

export function lowerModule(script: SyntaxNode, text: string, cache: FunctionCache): Module {
  cache.beginVersion();
  const expressions = new ExpressionLowering(text);
  const body = new StatementLowering(expressions, cache).block(script);
  return { text, body, mentioned: expressions.made.mentioned };
}

/** Turns the parser's statement nodes into those of `ast.ts`. */
class StatementLowering {
  /** Inside a function there is no `cache`, since a nested one moves with its parent. */
  constructor(
    private readonly lower: ExpressionLowering,
    private readonly cache?: FunctionCache,
  ) {}

  block(node: SyntaxNode | undefined): Statement[] {
    const block: Statement[] = [];
    for (const child of childrenOf(node)) {
      const lowered = this.statement(child);
      if (Array.isArray(lowered)) block.push(...lowered);
      else block.push(this.lower.note(lowered));
    }
    return block;
  }

  /** The statements of a list have been noted, and a lone one has not. */
  private statement(node: SyntaxNode, decorators: Expression[] = []): Statement | Statement[] {
    const { lower } = this;
    const { from, to } = node;
    const children = childrenOf(node).filter(({ name }) => name !== "async");
    const afterKeyword = children.slice(1);
    switch (node.name) {
      case "StatementGroup":
        return this.block(node);
      case "ExpressionStatement":
        return { kind: "assign", targets: [], value: lower.row(children), from, to };
      case "YieldStatement":
      case "AssertStatement":
      case "PrintStatement":
        return { kind: "assign", targets: [], value: lower.one(node), from, to };
      case "AssignStatement": {
        const untyped = children.filter(({ name }) => name !== "TypeDef");
        const targets = splitAt(untyped, "AssignOp").map((run) => lower.row(run));
        const value = targets.pop();
        return value && targets.length > 0 ? { kind: "assign", targets, value, from, to } : [];
      }
      case "UpdateStatement": {
        const target = lower.one(children[0]);
        const operator = lower.source(children[1]).slice(0, -1);
        const operands = [target, lower.row(children.slice(2))];
        const value = lower.note<Expression>({ kind: "operation", operator, operands, from, to });
        return { kind: "assign", targets: [target], value, from, to };
      }
      case "ImportStatement":
        return { kind: "import", names: this.imports(children), from, to };
      case "ScopeStatement":
        return { kind: "global", names: afterKeyword.map((name) => lower.source(name)), from, to };
      case "ReturnStatement":
        return { kind: "exit", how: "return", value: lower.row(afterKeyword), from, to };
      case "RaiseStatement":
        return { kind: "exit", how: "raise", from, to };
      case "BreakStatement":
      case "ContinueStatement":
        return { kind: "exit", how: "jump", from, to };
      case "IfStatement":
        return this.branches(children, node);
      case "MatchStatement":
        return childrenOf(named(children, "MatchBody")).reduceRight<Statement[]>(
          (otherwise, clause) => {
            const test: Expression = { kind: "other", parts: [], from: clause.from, to: clause.to };
            const body = this.block(named(childrenOf(clause), "Body"));
            return [lower.note({ kind: "if", test: lower.note(test), body, otherwise, from, to })];
          },
          [],
        );
      case "ForStatement":
      case "WhileStatement": {
        const [body, orElse] = children.filter(({ name }) => name === "Body");
        const header = splitAt(splitAt(afterKeyword, "Body")[0] ?? [], "in");
        const head = lower.row(header.pop() ?? []);
        const target = header[0] && lower.row(header[0]);
        const loop: Statement = { kind: "loop", target, head, body: this.block(body), from, to };
        return [lower.note(loop), ...this.block(orElse)];
      }
      case "WithStatement": {
        const header = insideBrackets(node).filter(({ name }) => !/^(async|with|Body)$/.test(name));
        const items = splitAt(header, ",").map(([value, , target]) => ({
          value: lower.one(value),
          target: target && lower.one(target),
        }));
        return { kind: "with", items, body: this.block(named(children, "Body")), from, to };
      }
      case "TryStatement":
        return this.attempt(children, node);
      case "DecoratedStatement": {
        const definition = children.pop();
        const applied = children.map((decorator) => this.decorator(decorator));
        return definition ? this.statement(definition, applied) : [];
      }
      case "FunctionDefinition": {
        const definition = { ...this.definition(node, children), decorators };
        return { kind: "function", definition, from, to };
      }
      case "ClassDefinition": {
        const bases = lower.entries(insideBrackets(named(children, "ArgList")));
        const body = this.block(named(children, "Body"));
        const name = lower.source(children[1]);
        return { kind: "class", name, bases: bases.map(({ value }) => value), body, from, to };
      }
      default:
        return [];
    }
  }

  private definition(node: SyntaxNode, children: SyntaxNode[]): FunctionDefinition {
    const { lower, cache } = this;
    if (!cache) {
      return {
        name: lower.source(children[1]),
        parameters: lower.parameters(named(children, "ParamList")),
        decorators: [],
        body: this.block(named(children, "Body")),
      };
    }
    const { definition, mentioned } = cache.get(lower.source(node), node.from, () => {
      const inner = new ExpressionLowering(lower.text);
      const definition = new StatementLowering(inner).definition(node, children);
      return { ...inner.made, from: node.from, definition };
    });
    for (const name of mentioned) lower.made.mentioned.add(name);
    return definition;
  }

  /** `elif` becomes an `if` inside the `else`. */
  private branches(nodes: SyntaxNode[], whole: SyntaxNode): Statement[] {
    const [keyword, test] = nodes;
    const bodyAt = nodes.findIndex(({ name }) => name === "Body");
    if (!keyword || bodyAt < 0) return [];
    const body = this.block(nodes[bodyAt]);
    if (keyword.name === "else") return body;
    const otherwise = this.branches(nodes.slice(bodyAt + 1), whole);
    const span = { from: keyword.from, to: whole.to };
    return [this.lower.note({ kind: "if", test: this.lower.one(test), body, otherwise, ...span })];
  }

  private attempt(nodes: SyntaxNode[], { from, to }: SyntaxNode): Statement[] {
    const attempt: StatementOf<"try"> = { kind: "try", body: [], handlers: [], from, to };
    let always: Statement[] = [];
    let clause = "";
    for (const node of nodes) {
      if (["try", "except", "else", "finally"].includes(node.name)) clause = node.name;
      else if (node.name !== "Body") continue;
      else if (clause === "except") attempt.handlers.push(this.block(node));
      else if (clause === "finally") always = this.block(node);
      else attempt.body.push(...this.block(node));
    }
    return [this.lower.note(attempt), ...always];
  }

  private imports(nodes: SyntaxNode[]): { name: string; path: string }[] {
    const spelled = (run: SyntaxNode[] = []) => run.map((node) => this.lower.source(node)).join("");
    const keywordAt = nodes.findIndex(({ name }) => name === "import");
    const origin = spelled(nodes.slice(1, Math.max(keywordAt, 1)));
    const listed = nodes
      .slice(keywordAt + 1)
      .flatMap((node) => (node.name === "importList" ? insideBrackets(node) : node))
      .filter(({ name }) => name !== "(" && name !== ")");
    return splitAt(listed, ",").map((run) => {
      const [dotted = "", alias] = splitAt(run, "as").map(spelled);
      if (origin) return { name: alias ?? dotted, path: `${origin}.${dotted}` };
      // `import torch.nn` binds `torch`.
      const top = dotted.replace(/\..*/, "");
      return alias ? { name: alias, path: dotted } : { name: top, path: top };
    });
  }

  /** The grammar gives a decorator as bare names and an argument list. */
  private decorator(node: SyntaxNode): Expression {
    const children = childrenOf(node);
    const [first, ...rest] = children.filter(({ name }) => name === "VariableName");
    const callee = rest.reduce<Expression>((owner, part) => {
      const name = this.lower.source(part);
      return this.lower.note({ kind: "attribute", owner, name, from: owner.from, to: part.to });
    }, this.lower.one(first));
    const list = named(children, "ArgList");
    if (!list) return callee;
    const args = this.lower.entries(insideBrackets(list));
    return this.lower.note({ kind: "call", callee, args, from: callee.from, to: list.to });
  }
}
