import { readFileSync } from "node:fs";
import { join } from "node:path";
import { parser } from "@lezer/python";
import fc from "fast-check";
import { expect, test } from "vitest";
import { RULES } from "../../src/lint/catalog";
import { FileLinter } from "../../src/lint/lint";
import { withinGrammar } from "../../src/lint/python/grammar-gaps";
import { errorsIn } from "../../src/lint/python/nodes";
import { PythonSyntax } from "../../src/lint/python/parse";
import { fixtures } from "../paths";
import { IMPORTS, lint } from "./check";

const script = (name: string) => readFileSync(join(fixtures, "cases", `${name}.py`), "utf8");
const CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)";
const covered = (text: string) => lint(text).map(({ at }) => text.slice(at.from, at.to));

test.for(
  Object.entries({
    "a BOM and CRLF": (text: string) => `\uFEFF${text.replaceAll("\n", "\r\n")}`,
    "non-ASCII text": (text: string) => text.replace(CLIP, `größe = "🙂"; ${CLIP}`),
    "a half-typed line above": (text: string) => text.replace("teacher =", "model.\nteacher ="),
    "an unclosed call in a class": (text: string) => text.replace("(48, 4)", "(48, "),
    "an unclosed string": (text: string) => text.replace("opt.zero_grad()", 'note = "so far'),
    "a half-typed last line": (text: string) => `${text}    if step ==`,
    "syntax that the grammar lacks": (text: string) =>
      text.replace(
        "    opt.zero_grad()",
        "    with a as (b, c), d as e.f:\n        g = 1. if h else 2.",
      ),
  }),
)("the clip is found exactly, with %s", ([, change]) => {
  expect(covered(change(script("case_08")))).toEqual([CLIP]);
});

test("every prefix of every example is checked without a crash", () => {
  const languages = {
    python: "python",
    deepspeed: "json",
    accelerate: "yaml",
    syntax: "yaml",
  } as const;
  for (const { subject, example } of RULES) {
    const linter = new FileLinter(languages[subject]);
    for (let end = 0; end <= example.wrong.length; end++) {
      for (const { at } of linter.lint(example.wrong.slice(0, end))) {
        expect(at.to).toBeLessThanOrEqual(end);
      }
    }
  }
});

test("random edits never crash it, and undoing them brings the same reports back", () => {
  const original = script("case_21");
  const expected = lint(original);
  const pieces = fc.constantFrom(
    ...'( ) [ { " """ : , . \\ @ = * \n 🙂 def class lambda'.split(" "),
  );
  const edit = fc.tuple(fc.nat(original.length), fc.nat(30), pieces);
  const property = fc.property(fc.array(edit, { maxLength: 4 }), (edits) => {
    const linter = new FileLinter("python");
    let text = original;
    for (const [from, removed, insert] of edits) {
      text = text.slice(0, from) + insert + text.slice(from + removed);
      linter.lint(text);
    }
    expect(linter.lint(original)).toEqual(expected);
  });
  fc.assert(property, { seed: 8, numRuns: 150 });
});

test("a tree that is reused after edits equals a fresh one", () => {
  const original = `${script("case_21")}
@a.b(c)
async def every_form(x=(1), *y: int):
    x += 2j, (lambda: y)
    try:
        for a, b in sum(c for c in y): pass
    finally:
        match x:
            case 1: del y
    @d.e(f)
    def inner():
        if x: return
        elif y: raise
`;
  const ends = [...original.matchAll(/\)$/gm)].map(({ index }) => index + 1);
  const property = fc.property(
    fc.uniqueArray(fc.constantFrom(...ends), { maxLength: 4 }),
    (places) => {
      let syntax = new PythonSyntax(original);
      syntax.module();
      for (const at of places.sort((a, b) => b - a)) {
        syntax = new PythonSyntax(
          `${syntax.text.slice(0, at)}.f(x)${syntax.text.slice(at)}`,
          syntax,
        );
        expect(syntax.module()).toEqual(new PythonSyntax(syntax.text).module());
      }
    },
  );
  fc.assert(property, { seed: 8, numRuns: 15 });
});

test("indenting or dedenting any line, and undoing that, leaves no stale nesting", () => {
  const original = script("case_21");
  const expected = new PythonSyntax(original).module();
  const lines = original.split("\n");
  let syntax = new PythonSyntax(original);
  for (const [index, line] of lines.entries()) {
    for (const changed of [`    ${line}`, line.replace(/^ {4}/, "")]) {
      syntax = new PythonSyntax(lines.with(index, changed).join("\n"), syntax);
      syntax = new PythonSyntax(original, syntax);
      expect(syntax.module()).toEqual(expected);
    }
  }
});

test.for(["yield", "x = yield  # note", "for a, *b in c: pass"])("%s parses", (code) => {
  const source = withinGrammar(`def f():\n  with g():\n    ${code}\n  h()\n`);
  expect(errorsIn(parser.parse(source))).toBe(0);
});

test("recursion and a call tree that doubles at each level both end", () => {
  const levels = Array.from(
    { length: 60 },
    (_, n) => `def f${n}(x):\n  f${n + 1}(x); f${n + 1}(x)`,
  );
  const text = `${IMPORTS}${levels.join("\n")}\ndef f60(x):\n  f0(x.half() + 1e-8)\nf0(1)\n`;
  expect(covered(text)).toEqual(["x.half() + 1e-8"]);
});
