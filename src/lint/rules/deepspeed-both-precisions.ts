import { bf16Section, isEnabled } from "../config/deepspeed";
import { setting } from "../config/tree";
import type { Rule } from "../rule";

export const deepspeedBothPrecisions: Rule<"deepspeed"> = {
  id: "deepspeed-both-precisions",
  subject: "deepspeed",
  severity: "error",
  explanation: `DeepSpeed refuses a config that enables both fp16 and bf16. Either or both may be \`"auto"\`.`,
  example: {
    wrong: `{ "fp16": { "enabled": true }, "bf16": { "enabled": true } }`,
    right: `{ "fp16": { "enabled": "auto" }, "bf16": { "enabled": "auto" } }`,
  },

  *check(root) {
    const sections = [setting(root, "fp16"), bf16Section(root)];
    const [, later] = sections
      .flatMap((section) => (isEnabled(section) && setting(section, "enabled")) || [])
      .sort((a, b) => a.from - b.from);
    if (!later) return;
    yield {
      at: later.at,
      message: "fp16 and bf16 are both enabled, which DeepSpeed refuses.",
      fix: "Enable only one. bf16 needs no loss scaling, where the hardware has it.",
    };
  },
};
