// Tells what training changes from what it does not. A checkpoint does not say, so this goes by names.
import { byteLength } from "../../numeric/tensor";
import { roleOf } from "../roles";
import type { Entry } from "./entries";

/** The names that torch's own layers, and stacked experts, give their parameters. */
const PARAMETER =
  /(^|\.)((in_proj_|[qkv]_proj_)?(weight|bias)|weight_(g|v|orig)|(weight|bias)_[ih]h\w*|original\d?|(gate_up|down)_proj|gamma|beta|cls_token|A_log|dt_bias)$/;
/** A loss keeps its class weights in a buffer called `weight`. */
const LOSS = /(^|[._])(loss|criterion)\w*\.weight$/i;
const CONSTANT =
  /(^|\.)(position_ids|token_type_ids|masked_bias|(\w*(causal|attn|attention)_)?mask|tril|(\w+_)?inv_freq|freqs_(cis|cos|sin)|_?(cos|sin)_cached|pe|relative_position_index)$/;

/** GPT-2 and its kin call their causal mask `bias`. */
const isCausalMask = ({ name, stored: { shape } }: Entry) =>
  /(^|\.)bias$/.test(name) && shape.length === 4 && shape[0] === 1 && shape[2] === shape[3];

/** Whether the model works it out from its configuration, so that a checkpoint need not hold it. */
export function isConstant(entry: Entry): boolean {
  return CONSTANT.test(entry.name) || isCausalMask(entry);
}

/** Whether it is a model's own floating-point tensor, and no optimizer state or bookkeeping. */
export function isWeight({ name, values }: Entry): boolean {
  if (values?.dtype.kind !== "float" || byteLength(values) === 0) return false;
  return ["weight", "master"].includes(roleOf({ name, shape: values.shape }));
}

/** Whether an optimizer is surely meant to move it. */
export function isLearned(entry: Entry): boolean {
  const { name } = entry;
  return isWeight(entry) && PARAMETER.test(name) && !LOSS.test(name) && !isCausalMask(entry);
}
