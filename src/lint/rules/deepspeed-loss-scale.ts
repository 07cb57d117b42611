import { bf16Section, isEnabled, isOn } from "../config/deepspeed";
import { type ConfigNode, numberIn, setting } from "../config/tree";
import type { Report, Rule } from "../rule";

const DYNAMIC_DEFAULTS = new Map<string, unknown>([
  ["initial_scale_power", 16],
  ["loss_scale_window", 1000],
  ["hysteresis", 2],
  ["consecutive_hysteresis", false],
  ["min_loss_scale", 1],
]);
/** 2^128 is infinite in fp32, in which the loss is scaled. */
const INFINITE_POWER = 128;

export const deepspeedLossScale: Rule<"deepspeed"> = {
  id: "deepspeed-loss-scale",
  subject: "deepspeed",
  severity: "error",
  explanation: `Loss-scale settings that cannot work, or that do nothing.

- Errors: a negative \`loss_scale\`; with dynamic scaling, a \`loss_scale_window\` or \`min_loss_scale\` that is not a positive whole number; a loss-scale key under \`bf16\`, which has no loss scale; and a fixed scale with the LAMB optimizer.
- Warnings: a dynamic setting changed from its default while \`loss_scale\` is fixed; a first scale below \`min_loss_scale\`; and an \`initial_scale_power\` that looks like the scale itself.

A disabled \`fp16\` section may keep its settings.`,
  example: {
    wrong: `{ "fp16": { "enabled": true, "loss_scale": 128, "loss_scale_window": 200 } }`,
    right: `{ "fp16": { "enabled": true, "loss_scale": 0, "loss_scale_window": 200 } }`,
  },

  *check(root) {
    for (const [key, node] of bf16Section(root)?.entries ?? []) {
      if ((key !== "loss_scale" && !DYNAMIC_DEFAULTS.has(key)) || node.value === "auto") continue;
      yield {
        at: node.at,
        message: `bf16 has no loss scale, and DeepSpeed refuses the key ${node.path}.`,
        fix: "Remove it.",
      };
    }
    const fp16 = setting(root, "fp16");
    const scale = setting(fp16, "loss_scale");
    if (scale && (typeof scale.value === "boolean" || (numberIn(scale) ?? 0) < 0)) {
      yield {
        at: scale.at,
        message: "DeepSpeed refuses a loss_scale that is negative or not a number.",
        fix: "Use 0 for dynamic scaling, or a fixed scale such as 128.",
      };
    } else if (fp16 && isEnabled(fp16) !== false) {
      const reports =
        !scale || numberIn(scale) === 0 ? whenDynamic(fp16) : whenFixed(root, fp16, scale);
      // With "auto", the section matters only in runs that turn fp16 on.
      for (const report of reports)
        yield isEnabled(fp16) ? report : { ...report, severity: "warning" };
    }
  },
};

function* whenFixed(root: ConfigNode, fp16: ConfigNode, scale: ConfigNode): Iterable<Report> {
  if (numberIn(scale) === undefined) return;
  if (String(setting(root, "optimizer", "type")?.value).toLowerCase() === "lamb") {
    yield {
      at: scale.at,
      message: "DeepSpeed's LAMB optimizer needs dynamic loss scaling.",
      fix: "Set loss_scale to 0.",
    };
  }
  for (const [key, fallback] of DYNAMIC_DEFAULTS) {
    const node = setting(fp16, key);
    const value = typeof fallback === "boolean" ? isOn(node) : numberIn(node);
    if (!node || value === fallback || node.value === "auto") continue;
    yield {
      at: node.at,
      severity: "warning",
      message: `${key} does nothing, because loss_scale fixes the scale at ${scale.value}.`,
      fix: "Set loss_scale to 0 for dynamic scaling, or remove this setting.",
    };
  }
}

function* whenDynamic(fp16: ConfigNode): Iterable<Report> {
  const floor = setting(fp16, "min_loss_scale");
  for (const node of [setting(fp16, "loss_scale_window"), floor]) {
    const value = numberIn(node);
    if (!node || value === undefined || (value > 0 && Number.isInteger(value))) continue;
    yield {
      at: node.at,
      message: `DeepSpeed refuses a ${node.path} of ${value}.`,
      fix: "Use a whole number of at least 1.",
    };
  }
  const start = setting(fp16, "initial_scale_power");
  const power = start ? numberIn(start) : 16;
  if (start && power !== undefined && power >= INFINITE_POWER) {
    yield {
      at: start.at,
      severity: "warning",
      message: `initial_scale_power is an exponent, and a scale of 2^${power} is infinite in fp32.`,
      fix: "Use 16 for a first scale of 65536.",
    };
  } else if (floor && power !== undefined && (numberIn(floor) ?? 0) > 2 ** power) {
    yield {
      at: floor.at,
      severity: "warning",
      message: `min_loss_scale is above the first scale of ${2 ** power}, so an overflow raises the scale, and the next one ends the run.`,
      fix: "Lower min_loss_scale. The default is 1.",
    };
  }
}
