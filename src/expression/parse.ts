// The language of conditions, watches and the Debug Console. docs/debugging.md describes it.
import type { Expression, Range, Scalar, Subscript, TensorNode } from "../protocol/expression";
import { syntaxError, type Token, Tokens, unexpected } from "./tokens";
import {
  CAST_STATISTICS,
  FORMAT_NAMES,
  type Kind,
  limitsOf,
  SCALINGS,
  STATISTICS,
  VARIABLES,
} from "./vocabulary";

/** A quantizer check, which the editor makes itself. With no filters, of the usual recipes. */
export interface Check {
  type: "check";
  of: TensorNode;
  filters: string[];
}

const COMPARISONS = ["<", "<=", ">", ">=", "==", "!="];
const SPELLINGS: Record<string, string> = { "&&": "and", "||": "or" };
const MAX_DEPTH = 32;

export function parseExpression(source: string): Expression | Check {
  const tokens = new Tokens(source);
  const parser = new Parser(tokens);
  const isCheck = tokens.peek().text === "check" && tokens.peek(1).text === "(";
  const tree = isCheck ? parser.check() : parser.either();
  if (tokens.peek().type !== "end") throw unexpected(tokens.peek(), "an operator or the end");
  return tree;
}

export function kindOf(node: Scalar): Kind {
  switch (node.type) {
    case "variable":
      return VARIABLES.get(node.name)?.kind ?? "number";
    case "unary":
    case "binary":
      return [...COMPARISONS, "and", "or", "not"].includes(node.op) ? "truth" : "number";
    default:
      return node.type === "text" ? "text" : "number";
  }
}

/** A method to each level of precedence, the loosest first. They are Python's. */
class Parser {
  private depth = 0;

  constructor(private readonly tokens: Tokens) {}

  check(): Check {
    this.tokens.next();
    this.tokens.expect("(");
    const of = this.tensor();
    const filters: string[] = [];
    while (this.tokens.take(",")) {
      let filter = "";
      do filter += this.word("a recipe").replace(/^["']|["']$/g, "");
      while (![",", ")", ""].includes(this.tokens.peek().text));
      filters.push(filter);
    }
    this.tokens.expect(")");
    return { type: "check", of, filters };
  }

  either(): Expression {
    return this.chain(["or", "||"], "truth", () => this.both());
  }

  private both(): Expression {
    return this.chain(["and", "&&"], "truth", () => this.negation());
  }

  private negation(): Expression {
    const not = this.tokens.take("not", "!");
    if (!not) return this.comparison();
    const of = this.nested(() => this.negation());
    return { type: "unary", op: "not", of: operand(of, "truth", not) };
  }

  /** `1 < x < 2` means both, as in Python. */
  private comparison(): Expression {
    let left = this.sum();
    let all: Scalar | undefined;
    for (let op = this.tokens.take(...COMPARISONS); op; op = this.tokens.take(...COMPARISONS)) {
      const right = this.sum();
      const isEquality = op.text === "==" || op.text === "!=";
      const kind = isEquality && left.type !== "tensor" ? kindOf(left) : "number";
      const one = binary(op.text, operand(left, kind, op), operand(right, kind, op));
      all = all ? binary("and", all, one) : one;
      left = right;
    }
    return all ?? left;
  }

  private sum(): Expression {
    return this.chain(["+", "-"], "number", () =>
      this.chain(["*", "/", "%"], "number", () => this.signed()),
    );
  }

  private signed(): Expression {
    const minus = this.tokens.take("-");
    if (!minus) return this.atom();
    const of = this.nested(() => this.signed());
    return { type: "unary", op: "-", of: operand(of, "number", minus) };
  }

  private atom(): Expression {
    const { tokens } = this;
    const { type, text } = tokens.peek();
    if (type === "number") return { type, value: numberIn(tokens.next()) };
    if (type === "text") return { type, value: tokens.next().text.slice(1, -1) };
    if (text === "(") return this.parenthesised();
    if (type !== "name" || text === "and" || text === "or") {
      throw unexpected(tokens.peek(), "a number, a name or a statistic");
    }
    const after = tokens.peek(1).text;
    if (after === "(") return this.call(tokens.next());
    if (VARIABLES.has(text) && after !== "." && after !== "[") {
      return { type: "variable", name: tokens.next().text };
    }
    return this.tensor();
  }

  private parenthesised(): Expression {
    this.tokens.expect("(");
    const inner = this.nested(() => this.either());
    this.tokens.expect(")");
    return inner;
  }

  private call(callee: Token): Scalar {
    const { text: name, at } = callee;
    if (name === "abs") {
      return { type: "unary", op: name, of: operand(this.parenthesised(), "number", callee) };
    }
    if (!STATISTICS.has(name)) {
      const known = [...STATISTICS.keys(), "abs"].join(", ");
      const what = name === "check" ? "check() stands alone" : `There is no function ${name}`;
      throw syntaxError(`${what} at column ${at + 1}. Choose from ${known}`);
    }
    this.tokens.expect("(");
    const of = this.tensor();
    const cast = CAST_STATISTICS.includes(name) ? this.cast() : {};
    this.tokens.expect(")");
    return { type: "statistic", name, of, ...cast };
  }

  private cast() {
    const { tokens } = this;
    const formats = `a format (${FORMAT_NAMES.join(", ")})`;
    if (!tokens.take(",")) throw unexpected(tokens.peek(), `a comma and ${formats}`);
    const format = limitsOf(tokens.peek().text.replace(/["']/g, ""));
    if (!format) throw unexpected(tokens.peek(), formats);
    tokens.next();
    if (!tokens.take(",")) return { format };
    const scaling = tokens.take(...SCALINGS)?.text;
    if (!scaling) throw unexpected(tokens.peek(), SCALINGS.join(" or "));
    return { format, scaling };
  }

  private tensor(): TensorNode {
    const { tokens } = this;
    if (tokens.peek().type !== "name") throw unexpected(tokens.peek(), "a tensor, such as output");
    const node: TensorNode = { type: "tensor", path: [tokens.next().text], slices: [] };
    for (let opener = tokens.take(".", "["); opener; opener = tokens.take(".", "[")) {
      if (opener.text === "[") {
        if (tokens.peek().type !== "text") node.slices.push(this.subscript());
        // A name with odd characters, as a ModuleDict may have.
        else node.path.push(tokens.next().text.slice(1, -1));
        tokens.expect("]");
        continue;
      }
      // So `blocks[2].down` was no slice.
      const indices = node.slices.splice(0).flat();
      if (indices.some((index) => typeof index !== "number" || index < 0)) {
        throw syntaxError("Put the slice after the whole path", opener.at);
      }
      if (tokens.peek().type !== "name") throw unexpected(tokens.peek(), "a name");
      node.path.push(...indices.map(String), tokens.next().text);
    }
    if (tokens.peek().text === "(") {
      throw syntaxError("There are no methods. Write, say, max(output)", tokens.peek().at);
    }
    return node;
  }

  private subscript(): Subscript {
    const items: Subscript = [];
    do items.push(this.tokens.take("...") ? "..." : this.range());
    while (this.tokens.take(","));
    return items;
  }

  private range(): number | Range {
    const start = this.integer();
    if (!this.tokens.take(":")) {
      if (start === undefined) throw unexpected(this.tokens.peek(), "a whole number or a range");
      return start;
    }
    return { start, stop: this.integer(), step: this.tokens.take(":") && this.integer() };
  }

  private integer(): number | undefined {
    const sign = this.tokens.take("-") ? -1 : 1;
    if (/^\d{1,15}$/.test(this.tokens.peek().text)) return sign * Number(this.tokens.next().text);
    if (sign < 0) throw unexpected(this.tokens.peek(), "a whole number");
    return undefined;
  }

  private word(wanted: string): string {
    const { type, text } = this.tokens.peek();
    if (type === "end" || text === ")") throw unexpected(this.tokens.peek(), wanted);
    return this.tokens.next().text;
  }

  private chain(operators: string[], kind: Kind, part: () => Expression): Expression {
    let left = part();
    for (let op = this.tokens.take(...operators); op; op = this.tokens.take(...operators)) {
      const name = SPELLINGS[op.text] ?? op.text;
      left = binary(name, operand(left, kind, op), operand(part(), kind, op));
    }
    return left;
  }

  private nested(part: () => Expression): Expression {
    if (++this.depth > MAX_DEPTH) throw syntaxError("It is nested too deeply");
    const tree = part();
    this.depth--;
    return tree;
  }
}

export function binary(op: string, left: Scalar, right: Scalar): Scalar {
  return { type: "binary", op, left, right };
}

const WANTED = { number: "a number", truth: "a comparison", text: "text in quotes" };

function operand(node: Expression, kind: Kind, { text, at }: Token): Scalar {
  if (node.type === "tensor" && kind === "number") {
    if (node.slices.length > 0) return { type: "statistic", name: "item", of: node };
    const path = node.path.join(".");
    const variables = [...VARIABLES.keys()].join(", ");
    throw syntaxError(
      `${path} is not a number. Take a statistic of a tensor, as in absmax(${path}), or use ${variables}`,
    );
  }
  if (node.type === "tensor" || kindOf(node) !== kind) {
    throw syntaxError(`"${text}" needs ${WANTED[kind]}`, at);
  }
  return node;
}

function numberIn({ text, at }: Token): number {
  const value = Number(text.replace(/[_%]/g, "")) / (text.endsWith("%") ? 100 : 1);
  if (!Number.isFinite(value)) throw syntaxError(`${text} is too large`, at);
  return value;
}
