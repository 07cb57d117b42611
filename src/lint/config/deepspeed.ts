// A DeepSpeed config's main switches. "auto" leaves one to the trainer, so it is never known here.
import { type ConfigNode, numberIn, setting } from "./tree";

export function isDeepSpeedConfig(root: ConfigNode): boolean {
  const own = ["zero_optimization", "train_micro_batch_size_per_gpu"];
  return (
    own.some((key) => root.entries.has(key)) ||
    [setting(root, "fp16"), bf16Section(root)].some((section) => setting(section, "enabled"))
  );
}

export function bf16Section(root: ConfigNode): ConfigNode | undefined {
  return setting(root, "bf16") ?? setting(root, "bfloat16");
}

/** Undefined for "auto". */
export function isEnabled(section: ConfigNode | undefined): boolean | undefined {
  const value = String(setting(section, "enabled")?.value ?? false).toLowerCase();
  if (value === "true" || value === "1") return true;
  return value === "false" || value === "0" ? false : undefined;
}

export function modelDtype(root: ConfigNode): "fp16" | "bf16" | "fp32" | undefined {
  const [fp16, bf16] = [setting(root, "fp16"), bf16Section(root)].map(isEnabled);
  if (fp16 === undefined || bf16 === undefined || (fp16 && bf16)) return undefined;
  if (fp16) return "fp16";
  return bf16 ? "bf16" : "fp32";
}

export function zeroStage(root: ConfigNode): number | undefined {
  const zero = setting(root, "zero_optimization");
  // An old spelling of stage 1.
  if (zero?.value === true) return 1;
  const stage = setting(zero, "stage");
  return stage ? numberIn(stage) : 0;
}
