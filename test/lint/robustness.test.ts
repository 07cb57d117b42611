import { readFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { RULES } from "../../src/lint/catalog";
import { FileLinter } from "../../src/lint/lint";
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
  const languages = { python: "python", deepspeed: "json", accelerate: "yaml" } as const;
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

test("recursion and a call tree that doubles at each level both end", () => {
  const levels = Array.from(
    { length: 60 },
    (_, n) => `def f${n}(x):\n  f${n + 1}(x); f${n + 1}(x)`,
  );
  const text = `${IMPORTS}${levels.join("\n")}\ndef f60(x):\n  f0(x.half() + 1e-8)\nf0(1)\n`;
  expect(covered(text)).toEqual(["x.half() + 1e-8"]);
});
