// The names under which each library writes a checkpoint's parts.
// Only in a folder do names matter: they say which file is which.
import type { Folder } from "../source";

export const INDEX = /\.(safetensors|bin)\.index(\.\w+)?\.json$/;
export const SHARD = /-\d{5}-of-\d{5}(\.\w+)?\.(safetensors|bin)$/;
export const WEIGHTS =
  /^((model|pytorch_model(_fsdp)?|adapter_model|pytorch_lora_weights|consolidated)(\.(bf|fp)\d+|\.(non_)?ema)?|diffusion_pytorch_model(\.[\w-]+)?)\.(safetensors|bin|pth?)$/;
/** What a trainer saves beside the weights. */
export const COMPANION =
  /^(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?|random_states_\d+)\.(pt|pth|bin|pkl)$/;
/** Accelerate numbers the second of each. Elsewhere `model_100.pt` is a checkpoint of its own. */
export const ACCELERATE_EXTRA =
  /^((pytorch_)?model|optimizer|scheduler|sampler|dl_state_dict|custom_checkpoint)(_\d+)?\.(safetensors|bin|pkl)$/;
export const RANDOM_STATE = /^(rng_state(_\d+)?\.pth|random_states_\d+\.pkl)$/;
export const TRAINER_STATE = "trainer_state.json";
export const TRAINER_ARGUMENTS = "training_args.bin";
/** Under FSDP the model and the optimizer each get a distributed checkpoint. */
export const FSDP_FOLDER = /^(pytorch_model_fsdp|optimizer)_\d+$/;
/** The Trainer's name for a save, and Accelerate's. */
export const SAVE_FOLDER = /^(tmp-)?checkpoint[-_]\d+$/;
/** One of a series of saves, by any trainer. */
export const NUMBERED = /(step|epoch|iter|iteration|checkpoint|ckpt)s?[-_=]?\d+/i;
/** Ranks that save without collectives each write a metadata file of their own. */
export const DISTRIBUTED_METADATA = /^(__\d+)?\.metadata$/;

export const isDistributedPart = (file: string) =>
  DISTRIBUTED_METADATA.test(file) || file.endsWith(".distcp");

export const isDeepSpeedPart = (file: string) => /_(model|optim)_states\.pt$/.test(file);

export const isModelFile = (file: string) =>
  INDEX.test(file) || SHARD.test(file) || WEIGHTS.test(file);

/** The files that make up the folder's own checkpoint. None if it has no model. */
export function bundledFiles(files: readonly string[]): string[] {
  if (!files.some((file) => isModelFile(file) || RANDOM_STATE.test(file))) return [];
  const isAccelerate = files.some((file) => file.startsWith("random_states_"));
  return files.filter(
    (file) =>
      isModelFile(file) ||
      COMPANION.test(file) ||
      file === TRAINER_STATE ||
      (isAccelerate && ACCELERATE_EXTRA.test(file)),
  );
}

/** Whether a trainer made the folder for one save, so that all its files are parts of that save. */
export function isSave(folder: Folder): boolean {
  const [files, folders] = [folder.files(), folder.folders()];
  const isTrainers = files.includes(TRAINER_ARGUMENTS) || files.includes(TRAINER_STATE);
  if (
    files.some((file) => RANDOM_STATE.test(file) || file === "optimizer.bin") ||
    (isTrainers && files.includes("optimizer.pt")) ||
    hasAcceleratesFolder(folder)
  ) {
    return true;
  }
  return (
    SAVE_FOLDER.test(folder.name) &&
    (isTrainers ||
      files.some(isModelFile) ||
      folders.some((name) => folder.folder(name).files().some(isModelFile)))
  );
}

/** Accelerate gives a model under FSDP or DeepSpeed a folder, and the Trainer calls on it for FSDP. */
export function hasAcceleratesFolder(folder: Folder): boolean {
  const folders = folder.folders();
  return (
    folders.includes("pytorch_model_fsdp_0") ||
    (folders.includes("pytorch_model") &&
      folder.folder("pytorch_model").files().some(isDeepSpeedPart))
  );
}
