// Valid Python that @lezer/python stumbles over is rewritten before it is parsed. Every offset is
// kept, and names and numbers are read from the original text.

const WITH_IN_BRACKETS = /^[ \t]*(?:async +)?with[ \t]*(?=\()/gm;
const STRING_COMMENT_OR_BRACKET = /"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*|[()]/g;

export function withinGrammar(text: string): string {
  return (
    withoutBracketsAfterWith(text.replace(/^\uFEFF/, "\n"))
      // `1.` and `1.e-8`
      .replace(/(?<![\w.])(\d[\d_]*)\.(?!\d)/g, "$10")
      // A `yield` with no value becomes a name.
      .replace(/\byield(?=[ \t]*(?:[#)\r\n]|$))/g, "_____")
      // `for a, *b in c`
      .replace(/\bfor [\w ,]*\*\w[\w ,]* in\b/g, (it) => it.replace("*", " "))
      // `with a as (b, c):` and `with a as self.b:`
      .replace(/ as (?:\([\w ,]*\)|\w+\.[\w.]+)(?=[:,])/g, (it) => " as ".padEnd(it.length, "_"))
  );
}

/** After `with (a, b):` the parser loses track of indentation, so this makes it `with  a, b :`. */
function withoutBracketsAfterWith(text: string): string {
  let rewritten = "";
  for (const { 0: keyword, index } of text.matchAll(WITH_IN_BRACKETS)) {
    const open = index + keyword.length;
    const close = open >= rewritten.length ? closingBracket(text, open) : undefined;
    if (close === undefined) continue;
    const items = text
      .slice(open + 1, close)
      .replace(STRING_COMMENT_OR_BRACKET, (it) => (it[0] === "#" ? " ".repeat(it.length) : it))
      .replace(/\\?[\r\n]/g, (it) => " ".repeat(it.length));
    rewritten += `${text.slice(rewritten.length, open)} ${items} `;
  }
  return rewritten + text.slice(rewritten.length);
}

function closingBracket(text: string, open: number): number | undefined {
  let depth = 0;
  for (const { 0: token, index } of text.slice(open).matchAll(STRING_COMMENT_OR_BRACKET)) {
    if (token === "(") depth++;
    if (token === ")" && --depth === 0) return open + index;
  }
  return undefined;
}
