import { checkOffload } from "../config/offload";
import { numberIn, replaceValue, setting } from "../config/tree";
import type { Rule } from "../rule";

const OWNED_BY_THE_FILE = [
  "gradient_accumulation_steps",
  "gradient_clipping",
  "zero_stage",
  "offload_optimizer_device",
  "offload_param_device",
  "offload_param_nvme_path",
  "offload_optimizer_nvme_path",
  "zero3_save_16bit_model",
];

export const accelerateDeepspeed: Rule<"accelerate"> = {
  id: "accelerate-deepspeed",
  subject: "accelerate",
  severity: "error",
  explanation: `With a \`deepspeed_config_file\`, Accelerate refuses \`mixed_precision\` and the ZeRO, offload, clipping and accumulation settings in its own config: they belong in that file. Without one, the offload settings are checked as in \`deepspeed-offload\`, but in any letter case. \`DEEPSPEED\` itself must be in upper case.`,
  example: {
    wrong: `distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  deepspeed_config_file: zero3.json`,
    right: `distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: zero3.json`,
  },

  *check(root) {
    const type = setting(root, "distributed_type");
    if (!type || String(type.value).toUpperCase() !== "DEEPSPEED") return;
    if (type.value !== "DEEPSPEED") {
      yield {
        at: type.at,
        message: "Accelerate takes distributed_type only in upper case.",
        fix: "Write DEEPSPEED.",
        quickFix: replaceValue(type, "DEEPSPEED"),
      };
    }
    const section = setting(root, "deepspeed_config");
    const file = setting(section, "deepspeed_config_file")?.value;
    if (file && file !== "none") {
      const mode = setting(root, "mixed_precision");
      const clashing = OWNED_BY_THE_FILE.map((key) => setting(section, key));
      for (const node of mode?.value === null ? clashing : [mode, ...clashing]) {
        if (!node) continue;
        yield {
          at: node.at,
          message: `Accelerate refuses ${node.path} beside a deepspeed_config_file.`,
          fix: "Remove it here, and set it in the DeepSpeed file.",
        };
      }
      return;
    }
    const stage = numberIn(setting(section, "zero_stage"));
    for (const [what, prefix] of [
      ["parameters", "offload_param"],
      ["optimizer", "offload_optimizer"],
    ] as const) {
      const given = setting(section, `${prefix}_device`);
      // Accelerate lowers the case on the way to DeepSpeed, which itself takes no other.
      const device =
        typeof given?.value === "string" ? { ...given, value: given.value.toLowerCase() } : given;
      const nvmePath = setting(section, `${prefix}_nvme_path`);
      yield* checkOffload({ what, device, nvmePath, stage });
    }
  },
};
