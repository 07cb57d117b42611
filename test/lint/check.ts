import { expect } from "vitest";
import { FileLinter, type Hazard } from "../../src/lint/lint";
import type { Language } from "../../src/lint/relevance";
import type { Edit } from "../../src/lint/rule";

export const IMPORTS = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n";

export function lint(text: string, language: Language = "python"): Hazard[] {
  return new FileLinter(language).lint(text);
}

/** Without the indentation that a template literal takes from the test around it. */
export function dedent(code: string): string {
  const indent = /^\n( *)/.exec(code)?.[1] ?? "";
  return `${code.replaceAll(`\n${indent}`, "\n").trim()}\n`;
}

/** Expects `rule` on exactly the lines that end in `# warning`, `# info` or `# error`. */
export function check(rule: string, code: string, language: Language = "python"): void {
  const marked = (language === "python" ? IMPORTS : "") + dedent(code);
  const expected = marked.split("\n").flatMap((line, index) => {
    const severity = /# (warning|info|error)$/.exec(line)?.[1];
    return severity ? `${index + 1} ${severity}` : [];
  });
  const text = marked.replace(/ +# (warning|info|error)$/gm, "");
  const reported = lint(text, language)
    .filter((hazard) => hazard.rule === rule)
    .map(({ at, severity }) => `${text.slice(0, at.from).split("\n").length} ${severity}`);
  expect(reported).toEqual(expected);
}

export function applied(text: string, edits: readonly Edit[]): string {
  return edits
    .toSorted((a, b) => b.from - a.from)
    .reduce(
      (result, { from, to, insert }) => result.slice(0, from) + insert + result.slice(to),
      text,
    );
}
