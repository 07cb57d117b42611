// Why a config cannot be parsed, in its user's words.
import { type ParseError, printParseErrorCode } from "jsonc-parser";
import { CST, type Document, isMap, Lexer } from "yaml";
import type { Span } from "../rule";

export interface SyntaxFault {
  at: Span;
  /** A clause: "a comma is missing". */
  cause: string;
  fix: string;
  refusedBy: string;
  /** Whether every library that reads such files refuses it. */
  isCertain: boolean;
}

type JsonError = ReturnType<typeof printParseErrorCode>;

/** Hjson, which is what DeepSpeed itself reads, refuses these too. */
const BROKEN_JSON: Partial<Record<JsonError, string>> = {
  CloseBraceExpected: "a closing brace is missing",
  CloseBracketExpected: "a closing bracket is missing",
  UnexpectedEndOfString: "a closing quote is missing",
  EndOfFileExpected: "there is more after the outermost braces have closed",
};
const LOOSE_JSON: Partial<Record<JsonError, string>> = {
  CommaExpected: "a comma is missing before this",
  ColonExpected: "a colon is missing",
  ValueExpected: "a value is missing",
  PropertyNameExpected: "a key in double quotes is missing",
  InvalidSymbol: "JSON has only numbers, true, false, null, and text in double quotes",
  InvalidEscapeCharacter: "a backslash in a string must be doubled",
  InvalidNumberFormat: "this is no JSON number",
};

export function jsonFault(text: string, [first]: ParseError[]): SyntaxFault | undefined {
  if (!first) return undefined;
  const code = printParseErrorCode(first.error);
  // The parser asks for a comma where a list is closed with a brace, or the reverse.
  const isMismatched = code === "CommaExpected" && /[\]}]/.test(text.charAt(first.offset));
  const broken = isMismatched ? "the brackets and braces do not match" : BROKEN_JSON[code];
  return {
    at: { from: first.offset, to: first.offset + first.length },
    cause: broken ?? LOOSE_JSON[code] ?? "this is not valid JSON",
    fix: "Correct the JSON, here or just above.",
    refusedBy: broken ? "DeepSpeed" : "The Trainer and Accelerate",
    isCertain: broken !== undefined,
  };
}

export function yamlFault(text: string, { errors, contents }: Document): SyntaxFault | undefined {
  const fault = (from: number, cause: string, fix = "Correct the YAML, here or just above.") => {
    const at = { from, to: Math.min(from + 1, text.length) };
    return { at, cause, fix, refusedBy: "Accelerate", isCertain: true };
  };
  const tab = text.includes("\t") ? firstBareTab(text) : undefined;
  if (tab !== undefined) return fault(tab, "there is a tab here", "Use spaces.");
  const [error] = errors;
  if (error?.code === "MULTIPLE_DOCS") return fault(error.pos[0], "a second document starts here");
  if (error) {
    const cause = error.message.replace(/^[A-Z](?=[a-z])/, (first) => first.toLowerCase());
    return fault(error.pos[0], cause);
  }
  return isMap(contents) ? undefined : fault(0, "it is not made of `key: value` lines");
}

/** YAML allows a tab between tokens. PyYAML allows one only in quotes, comments and block text. */
function firstBareTab(text: string): number | undefined {
  let [offset, isBlock, isScalar] = [0, false, false];
  for (const token of new Lexer().lex(text)) {
    const type: string | null = isScalar ? "text" : CST.tokenType(token);
    isScalar = type === "scalar";
    // The lexer's own markers, which are not in the text.
    if (isScalar || type === "doc-mode" || type === "flow-error-end") continue;
    const isBare = type === "space" || (type === "text" && !isBlock);
    if (isBare && token.includes("\t")) return offset + token.indexOf("\t");
    if (type === "block-scalar-header" || type === "text") isBlock = type !== "text";
    offset += token.length;
  }
  return undefined;
}
