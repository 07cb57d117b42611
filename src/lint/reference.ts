import { RULES } from "./catalog";
import type { AnyRule } from "./rule";

/** The text of docs/rules.md. */
export function referencePage(): string {
  return `${[
    "# Lint rules",
    "<!-- Generated from src/lint/rules. Rewrite it with: npx vitest run test/lint/reference -u -->",
    "What the editor and [`ulpscope lint`](language.md#lint) report before a job starts. Each rule's file in `src/lint/rules` has a wrong and a right example.",
    ...RULES.flatMap(section),
  ].join("\n\n")}\n`;
}

function section({ id, explanation }: AnyRule): string[] {
  return [`## ${id}`, explanation];
}
