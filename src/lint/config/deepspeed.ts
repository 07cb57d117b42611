// A DeepSpeed config's main switches. "auto" leaves one to the trainer, so it is never known here.
import { type ConfigNode, numberIn, setting } from "./tree";

export function isDeepSpeedConfig(root: ConfigNode): boolean {
  const own = ["zero_optimization", "train_micro_batch_size_per_gpu"];
  return (
    own.some((key) => root.entries.has(key)) ||
    [setting(root, "fp16"), bf16Section(root)].some((section) => setting(section, "enabled"))
  );
}

const TELLING_KEY =
  /^[ \t{]*["']?((zero_optimization|train_micro_batch_size_per_gpu)["']?\s*:|(fp16|bf16)["']?\s*:\s*\{)/m;

/** For text with a syntax fault, which may have put the telling keys out of the tree's top level. */
export function looksLikeDeepSpeedConfig(text: string): boolean {
  return TELLING_KEY.test(text);
}

export function bf16Section(root: ConfigNode): ConfigNode | undefined {
  return setting(root, "bf16") ?? setting(root, "bfloat16");
}

/** As pydantic reads a switch, in any letter case. False if it is absent, and undefined for "auto". */
export function isOn(node: ConfigNode | undefined): boolean | undefined {
  const value = String(node?.value ?? false);
  if (/^(true|t|yes|y|on|1)$/i.test(value)) return true;
  return /^(false|f|no|n|off|0)$/i.test(value) ? false : undefined;
}

export function isEnabled(section: ConfigNode | undefined): boolean | undefined {
  return isOn(setting(section, "enabled"));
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
