import { RULES } from "./catalog";
import type { AnyRule, Subjects } from "./rule";

const FILES: Record<keyof Subjects, { title: string; fence: string }> = {
  python: { title: "Python", fence: "python" },
  deepspeed: { title: "DeepSpeed JSON", fence: "json" },
  accelerate: { title: "Accelerate YAML", fence: "yaml" },
  syntax: { title: "DeepSpeed JSON, Accelerate YAML", fence: "yaml" },
};

/** The text of docs/rules.md. */
export function referencePage(): string {
  const rows = RULES.map(
    ({ id, subject, severity }) => `| [${id}](#${id}) | ${FILES[subject].title} | ${severity} |`,
  );
  return `${[
    "# Rules",
    "<!-- Generated from src/lint/rules. Rewrite it with: npx vitest run test/lint/reference -u -->",
    "What the editor and `ulpscope lint` report before a job starts. [In the source](language.md) says how to run the rules and how to turn one off.",
    ["| Rule | Reads | Severity, at most |", "|---|---|---|", ...rows].join("\n"),
    ...RULES.flatMap(section),
  ].join("\n\n")}\n`;
}

function section({ id, subject, explanation, example }: AnyRule): string[] {
  const block = (code: string) => `\`\`\`${FILES[subject].fence}\n${code}\n\`\`\``;
  return [
    `## ${id}`,
    explanation,
    "Reported:",
    block(example.wrong),
    "Fine:",
    block(example.right),
  ];
}
