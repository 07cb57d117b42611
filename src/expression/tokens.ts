import { Failure } from "../failure";

export interface Token {
  type: "number" | "name" | "text" | "symbol" | "end";
  text: string;
  /** From 0. */
  at: number;
}

const PATTERNS: [Token["type"], RegExp][] = [
  // A percent sign belongs to the number before it, unless an operand follows: `step%10`.
  ["number", /(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?(?:%(?!\s*[\d(.]))?/iy],
  ["name", /[\p{L}_][\p{L}\p{N}_]*/uy],
  ["text", /"[^"]*"|'[^']*'/y],
  ["symbol", /\.\.\.|[<>=!]=|&&|\|\||[-+*/%<>()[\],:.!]/y],
];
/** After a name, as in `blocks.0.down`, a dot and digits are no fraction. */
const SEGMENT = /\.([\p{L}\p{N}_]+)/uy;
/** A Sequential's layers have paths such as `0.weight`. */
const NUMBERED_LAYER = /\d+(?=(?:\.\d+)*\.(?!e[+-]?\d)[\p{L}_])/uy;
const MAX_LENGTH = 1000;

/** The tokens of one expression, read from left to right. */
export class Tokens {
  private readonly all: Token[] = [];
  private position = 0;

  constructor(source: string) {
    if (source.length > MAX_LENGTH) throw syntaxError(`Keep it under ${MAX_LENGTH} characters`);
    for (let at = 0; at < source.length; ) {
      at += /\s/.test(source.charAt(at)) ? 1 : this.read(source, at);
    }
    this.all.push({ type: "end", text: "", at: source.length });
  }

  peek(ahead = 0): Token {
    return this.all[Math.min(this.position + ahead, this.all.length - 1)] as Token;
  }

  next(): Token {
    const token = this.peek();
    this.position++;
    return token;
  }

  /** Takes the next token if it is one of these words or symbols. */
  take(...texts: string[]): Token | undefined {
    return texts.includes(this.peek().text) ? this.next() : undefined;
  }

  expect(text: string): void {
    if (!this.take(text)) throw unexpected(this.peek(), `"${text}"`);
  }

  private read(source: string, at: number): number {
    const match = (pattern: RegExp) => Object.assign(pattern, { lastIndex: at }).exec(source);
    const last = this.all.at(-1);
    const segment = (last?.type === "name" || last?.text === "]") && match(SEGMENT);
    if (segment) {
      this.all.push({ type: "symbol", text: ".", at });
      this.all.push({ type: "name", text: segment[1] as string, at: at + 1 });
      return segment[0].length;
    }
    for (const [type, pattern] of [["name", NUMBERED_LAYER] as const, ...PATTERNS]) {
      const text = match(pattern)?.[0];
      if (text === undefined) continue;
      this.all.push({ type, text, at });
      return text.length;
    }
    const character = String.fromCodePoint(source.codePointAt(at) ?? 0);
    const advice = { "=": " (to compare, write ==)", '"': " (it is never closed)" }[character];
    throw syntaxError(`Unexpected ${character}${advice ?? ""}`, at);
  }
}

export function unexpected({ type, text, at }: Token, wanted: string): Failure {
  return type === "end"
    ? syntaxError(`Expected ${wanted} at the end`)
    : syntaxError(`Expected ${wanted}, and found "${text}"`, at);
}

export function syntaxError(message: string, at?: number): Failure {
  const where = at === undefined ? "" : ` at column ${at + 1}`;
  return new Failure("bad-expression", `${message}${where}.`);
}
