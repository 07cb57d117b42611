import { elementCount, readElements, type Tensor } from "../numeric/tensor";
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
  const stated = statedStep(metadata);
  if (stated !== undefined) return stated;
  const counter = tensors.find(
    (it) =>
      /(^|state\..*\.)(global_)?step$/.test(it.name) && elementCount(it.shape) === 1 && !it.absent,
  );
  return (counter && countIn(counter)) ?? stepInPath(path);
}

export function statedStep(metadata: Checkpoint["metadata"]): number | undefined {
  return KEYS.map((key) => Number(metadata.get(key) || NaN)).find(isSize);
}

export function countIn(counter: Tensor): number | undefined {
  // A count kept in bf16 sticks at 256.
  if (counter.dtype.bits < 32 || elementCount(counter.shape) !== 1) return undefined;
  const count = Number(readElements(counter, 0, 1)[0]);
  return isSize(count) ? count : undefined;
}

/** From the file's name or its folder's: `checkpoint-500`, `run-step12/model.safetensors`. */
export function stepInPath(path: string): number | undefined {
  const names = path.split(/[\\/]/).filter(Boolean).slice(-2).reverse();
  const pattern =
    /(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|^(?:checkpoint|ckpt)[-_])(\d+)(?![a-z\d])/i;
  const digits = names.map((name) => pattern.exec(name)?.[1]).find(Boolean);
  return digits === undefined ? undefined : Number(digits);
}
