import { DTYPES } from "../../numeric/dtypes";
import { formatNumber } from "../../protocol/format";
import type { Checkpoint } from "../checkpoint";
import { IN_MEMORY_FORMAT } from "../remote";
import { finding } from "./finding";
import { isModelWeight, type Rule, type Subject } from "./subject";

/** An empty `scaler` is a disabled one, saved on purpose. Lightning names it after its plugin. */
const SCALER =
  /(^|\.)(\w*scaler(_state\w*)?(\.|$)|_growth_tracker$|cur_scale$|(amp|native_amp_scaling_state)\..*scale$)/i;
const SCALE = /(scaler\w*|MixedPrecision\w*|native_amp_scaling_state)\._?scale$|(^|\.)cur_scale$/i;

function hasScaler({ metadata, tensors }: Checkpoint): boolean {
  return (
    [...metadata.keys()].some((key) => SCALER.test(key)) ||
    tensors.some(({ name }) => SCALER.test(name))
  );
}

export const missingScaler: Rule = (subject) => {
  const { checkpoint, tensors, step } = subject;
  // Without optimizer state it is an export, not something to resume from.
  const resumes =
    checkpoint.format !== IN_MEMORY_FORMAT && tensors.some(({ role }) => role === "optimizer");
  const evidence = resumes && step !== 0 && !hasScaler(checkpoint) && evidenceOfFloat16(subject);
  if (!evidence) return [];
  // On a CPU the Trainer ignores fp16, and has no scaler to save.
  const isOnCpu = checkpoint.metadata.get("training_args.use_cpu") === "true";
  return [
    finding({
      kind: "missing-scaler",
      severity: isOnCpu ? "info" : "warning",
      message: `${evidence}, but there is no loss scaler's state beside the optimizer's. A resumed run starts again from the initial scale, and skips steps until it has come down.`,
      fix: "Save scaler.state_dict() with the optimizer's, and load it on resume.",
    }),
  ];
};

function evidenceOfFloat16({ checkpoint, tensors, dtype }: Subject): string | undefined {
  for (const [key, value] of checkpoint.metadata) {
    const isFlag = /(^|\.)(use_)?fp16(\.enabled)?$/.test(key) && /^true$/i.test(value);
    const isName =
      /(precision|(amp|autocast|compute|^|\.)_?dtype)$/.test(key) &&
      /^((torch\.)?(float16|half)|fp16|16|16-mixed)$/.test(value);
    if (isFlag || isName) return `The run used fp16 (${key} is ${value})`;
  }
  if (dtype === DTYPES.float16.name) return "The run is configured for fp16";
  // Frozen fp16 weights under fp32 adapters say nothing about how the gradients were computed.
  const weights = tensors.filter(isModelWeight);
  const isHalf = weights.length > 0 && weights.every((it) => it.dtype === DTYPES.float16);
  return isHalf ? "The weights are fp16" : undefined;
}

/** What normalizes a data set is called a scaler too, but it has no growth factor or tracker. */
function isLossScale({ metadata }: Checkpoint, key: string): boolean {
  if (!SCALE.test(key)) return false;
  const owner = key.replace(/[^.]*$/, "");
  return (
    /grad|loss|amp|precision|cur_scale/i.test(key) ||
    ["growth_factor", "_growth_tracker"].some((it) => metadata.has(owner + it))
  );
}

export const collapsedScale: Rule = ({ checkpoint }) =>
  [...checkpoint.metadata]
    .filter(
      ([key, value]) => isLossScale(checkpoint, key) && /^(-?[\d.e+-]+|NaN|Infinity)$/.test(value),
    )
    .map(([key, value]) => ({ key, scale: Number(value) }))
    .filter(({ scale }) => !(scale >= 1 && scale < Infinity))
    .map(({ key, scale }) =>
      finding({
        kind: "collapsed-loss-scale",
        severity: scale > 0 && scale < 1 ? "warning" : "error",
        message: `The loss scale (${key}) is ${formatNumber(scale)}. It falls below 1 only when gradients overflow whatever the scale, and at 0 the next update writes NaN.`,
        fix: "Resume from before the scale fell, and find what overflows by running under the probe.",
      }),
    );
