import type { Rule } from "../rule";

export const configSyntax: Rule<"syntax"> = {
  id: "config-syntax",
  subject: "syntax",
  severity: "error",
  explanation: `A config that cannot be parsed, so that the other rules may miss its settings. Only the first fault is reported.

- Errors: YAML that PyYAML refuses, which includes any tab outside quotes and comments; and JSON with an unclosed or extra brace, bracket or quote.
- Warnings: other faults in JSON, such as a missing comma. The Trainer and Accelerate refuse them, but DeepSpeed by itself reads Hjson, and may not. Comments and trailing commas are not reported.
- Infos: any of these in a template, which is a file with \`\${\`, \`{{\` or \`{%\` in it.`,
  example: {
    wrong: `distributed_type: FSDP
fsdp_config:
\tfsdp_version: 2`,
    right: `distributed_type: FSDP
fsdp_config:
  fsdp_version: 2`,
  },

  *check({ text, fault: { at, cause, fix, refusedBy, isCertain } }) {
    if (/\$\{|\{[{%]/.test(text)) {
      yield {
        at,
        severity: "info",
        message: `This template cannot be parsed, and so is not fully checked: ${cause}.`,
        fix: "Check the file that is made from it.",
      };
      return;
    }
    yield {
      at,
      severity: isCertain ? "error" : "warning",
      message: `${refusedBy} cannot parse this file, and it is not fully checked: ${cause}.`,
      fix,
    };
  },
};
