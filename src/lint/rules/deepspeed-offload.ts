import { zeroStage } from "../config/deepspeed";
import { checkOffload } from "../config/offload";
import { numberIn, setting } from "../config/tree";
import type { Rule } from "../rule";

export const deepspeedOffload: Rule<"deepspeed"> = {
  id: "deepspeed-offload",
  subject: "deepspeed",
  severity: "error",
  explanation: `Errors: a device other than \`cpu\`, \`nvme\` or \`none\`; NVMe with no \`nvme_path\`; and a partial offload (\`ratio\` below 1) outside stage 3. Warnings: an offload that the ZeRO stage ignores. Parameters and NVMe need stage 3, and the optimizer needs stage 1.`,
  example: {
    wrong: `{ "zero_optimization": { "stage": 2, "offload_param": { "device": "cpu" } } }`,
    right: `{ "zero_optimization": { "stage": 3, "offload_param": { "device": "cpu" } } }`,
  },

  *check(root) {
    const stage = zeroStage(root);
    const sections = {
      parameters: setting(root, "zero_optimization", "offload_param"),
      optimizer: setting(root, "zero_optimization", "offload_optimizer"),
    };
    for (const what of ["parameters", "optimizer"] as const) {
      const device = setting(sections[what], "device");
      yield* checkOffload({ what, device, nvmePath: setting(sections[what], "nvme_path"), stage });
    }
    const ratio = setting(sections.optimizer, "ratio");
    if (ratio && (numberIn(ratio) ?? 1) < 1 && stage !== undefined && stage !== 3) {
      yield {
        at: ratio.at,
        message: `DeepSpeed refuses a partial offload in ZeRO stage ${stage}.`,
        fix: "Use stage 3, or remove the ratio.",
      };
    }
  },
};
