import { elementCount, readElements } from "../numeric/tensor";
import type { Checkpoint } from "./checkpoint";
import { isSize } from "./limits";

const KEYS = [
  "trainer_state.global_step",
  "global_step",
  "global_steps",
  "step",
  "steps",
  "iteration",
  "iter_num",
  "num_updates",
  "train_state.step",
];

/** Optimizer steps taken: from the metadata, or else the optimizer's count, or else the path. */
export function stepOf({ metadata, tensors }: Checkpoint, path: string): number | undefined {
  const stated = KEYS.map((key) => Number(metadata.get(key) || NaN)).find(isSize);
  if (stated !== undefined) return stated;
  const counter = tensors.find(
    (it) =>
      /(^|state\..*\.)(global_)?step$/.test(it.name) && elementCount(it.shape) === 1 && !it.absent,
  );
  // A count kept in bf16 sticks at 256.
  const counted = counter && counter.dtype.bits >= 32 && Number(readElements(counter, 0, 1)[0]);
  return isSize(counted) ? counted : stepInPath(path);
}

/** From the file's name or its folder's: `checkpoint-500`, `run-step12/model.safetensors`. */
export function stepInPath(path: string): number | undefined {
  const names = path.split(/[\\/]/).filter(Boolean).slice(-2).reverse();
  const pattern =
    /(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|^(?:checkpoint|ckpt)[-_])(\d+)(?![a-z\d])/i;
  const digits = names.map((name) => pattern.exec(name)?.[1]).find(Boolean);
  return digits === undefined ? undefined : Number(digits);
}
