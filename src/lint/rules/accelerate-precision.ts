import { type ConfigNode, listed, replaceValue, setting } from "../config/tree";
import type { Report, Rule } from "../rule";

const MODES = ["no", "fp16", "bf16", "fp8"];
const MEANT = new Map([
  ["float16", "fp16"],
  ["half", "fp16"],
  ["bfloat16", "bf16"],
  ["float8", "fp8"],
  ["fp32", "'no'"],
  ["float32", "'no'"],
  ["none", "'no'"],
]);
const FP8_CHOICES = new Map([
  ["fp8_format", ["HYBRID", "E4M3", "E5M2"]],
  ["amax_compute_algo", ["max", "most_recent"]],
]);

export const acceleratePrecision: Rule<"accelerate"> = {
  id: "accelerate-precision",
  subject: "accelerate",
  severity: "error",
  explanation: `\`mixed_precision\` must be \`'no'\`, \`fp16\`, \`bf16\` or \`fp8\`. A bare \`no\` is YAML's false, on which \`accelerate launch\` fails. A top-level \`bf16\` key is refused, and the old \`fp16\` key is ignored beside \`mixed_precision\`. Transformer Engine's \`fp8_format\` and \`amax_compute_algo\` are checked too.`,
  example: {
    wrong: `distributed_type: MULTI_GPU
mixed_precision: no`,
    right: `distributed_type: MULTI_GPU
mixed_precision: 'no'`,
  },

  *check(root) {
    const mode = setting(root, "mixed_precision");
    const name = String(mode?.value).toLowerCase();
    // A file with `$NAME` or `{{ name }}` in it is a template.
    const isGiven = mode?.value !== null && mode?.value !== undefined && !/[${]/.test(name);
    if (mode && isGiven && !MODES.includes(name)) {
      const meant = mode.value === false ? "'no'" : MEANT.get(name);
      yield {
        at: mode.at,
        message:
          typeof mode.value === "boolean"
            ? `YAML reads this as ${name}, and Accelerate needs a string.`
            : `Accelerate has no mixed_precision mode "${mode.value}".`,
        fix: "Use 'no' (with the quotes), fp16, bf16 or fp8.",
        quickFix: meant ? replaceValue(mode, meant) : undefined,
      };
    }
    const bf16 = setting(root, "bf16");
    if (bf16) {
      yield {
        at: bf16.at,
        message: "Accelerate refuses a config with the key bf16.",
        fix: "Remove it, and choose the precision with mixed_precision.",
      };
    }
    const fp16 = setting(root, "fp16");
    if (fp16?.value === true && mode && name !== "fp16") {
      yield {
        at: fp16.at,
        severity: "warning",
        message: "fp16 does nothing, because mixed_precision is set.",
        fix: "Remove it.",
      };
    }
    if (name === "fp8") yield* fp8Recipe(setting(root, "fp8_config"));
  },
};

function* fp8Recipe(recipe: ConfigNode | undefined): Iterable<Report> {
  if (String(setting(recipe, "backend")?.value).toUpperCase() !== "TE") return;
  for (const [key, choices] of FP8_CHOICES) {
    const node = setting(recipe, key);
    const value = typeof node?.value === "string" ? node.value.toLowerCase() : undefined;
    if (!node || !value || choices.some((choice) => choice.toLowerCase() === value)) continue;
    yield {
      at: node.at,
      message: `Accelerate does not take "${node.value}" for ${key}.`,
      fix: `Use ${listed(choices)}.`,
    };
  }
}
