// A model's weights with the files that go with them, as `save_pretrained`, the Trainer and
// Accelerate's `save_state` write them. Only here do names matter: they say which file is which.
import { finding } from "../audit/finding";
import { type Checkpoint, emptyCheckpoint, include } from "../checkpoint";
import { unfinished } from "../failures";
import { readJsonObject, scalarsOf } from "../json";
import { readFile } from "../open-file";
import { nameByShape } from "../optimizer-names";
import { sortedNames } from "../order";
import { type Folder, listedFile } from "../source";
import { latestTag, readDeepSpeed } from "./deepspeed";
import { isDistributedPart, readDistributed } from "./distributed";
import { readShards } from "./sharded";

const INDEX = /\.(safetensors|bin)\.index(\.\w+)?\.json$/;
export const SHARD = /-\d{5}-of-\d{5}(\.\w+)?\.(safetensors|bin)$/;
const WEIGHTS =
  /^(model|(diffusion_)?pytorch_model(_fsdp)?|adapter_model|consolidated)(\.(bf|fp)\d+|\.non_ema)?\.(safetensors|bin|pth?)$/;
const COMPANION =
  /^(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?|random_states_\d+)\.(pt|pth|bin|pkl)$/;
/** Accelerate numbers the second of each. Elsewhere `model_100.pt` is a checkpoint of its own. */
const ACCELERATE_EXTRA =
  /^((pytorch_)?model|optimizer|scheduler|sampler|custom_checkpoint)(_\d+)?\.(safetensors|bin|pkl)$/;
const TRAINER_STATE = "trainer_state.json";

/** The files that make up the folder's own checkpoint. None if it has no model. */
export function bundledFiles(files: readonly string[]): string[] {
  const isModel = (file: string) => INDEX.test(file) || SHARD.test(file) || WEIGHTS.test(file);
  const isAccelerate = files.some((file) => file.startsWith("random_states_"));
  const hasState = files.some(
    (file) => /^(rng_state|random_states_)/.test(file) && COMPANION.test(file),
  );
  if (!files.some(isModel) && !hasState) return [];
  return files.filter(
    (file) =>
      isModel(file) ||
      COMPANION.test(file) ||
      file === TRAINER_STATE ||
      (isAccelerate && ACCELERATE_EXTRA.test(file)),
  );
}

export function readBundle(folder: Folder): Checkpoint {
  const files = sortedNames(bundledFiles(folder.files()));
  const whole = emptyCheckpoint(folder.name, "model folder");
  const weights = readWeights(folder, files);
  if (weights) include(whole, weights);

  const companions = files.filter(
    (it) =>
      !WEIGHTS.test(it) && !SHARD.test(it) && (COMPANION.test(it) || ACCELERATE_EXTRA.test(it)),
  );
  for (const file of companions)
    include(whole, readFile(listedFile(folder, file)), file.replace(/\.\w+$/, ""));
  nameByShape(whole.tensors);

  const tag = latestTag(folder);
  if (tag) include(whole, readDeepSpeed(folder.folder(tag)), "deepspeed");
  // Under FSDP the model and the optimizer each get a distributed checkpoint.
  for (const name of folder
    .folders()
    .filter((it) => /^(pytorch_model_fsdp|optimizer)_\d+$/.test(it))) {
    const part = folder.folder(name);
    if (part.files().some(isDistributedPart)) include(whole, readDistributed(part));
  }

  if (files.includes(TRAINER_STATE)) {
    whole.format = "Trainer checkpoint";
    const source = listedFile(folder, TRAINER_STATE);
    include(
      whole,
      { tensors: [], metadata: scalarsOf(readJsonObject(source)), size: source.size },
      "trainer_state",
    );
  } else if (/^checkpoint-\d+$/.test(folder.name) && files.includes("training_args.bin")) {
    const message = `The Trainer writes ${TRAINER_STATE} last, and it is missing: this save has not finished.`;
    const fix = "Wait if it is still being written. Otherwise resume from an earlier checkpoint.";
    whole.defects = [
      ...(whole.defects ?? []),
      finding({ kind: "unfinished-save", severity: "error", message, fix }),
    ];
  } else if (weights && companions.length === 0 && !tag) {
    whole.format = weights.format;
  }
  return whole;
}

/** Of several copies, the one that `from_pretrained` would load: safetensors, and no variant. */
function readWeights(folder: Folder, files: string[]): Checkpoint | undefined {
  const rank = (file: string) =>
    (/^[^.]+\.\w+(\.index\.json)?$/.test(file) ? 0 : 4) +
    (file.includes(".safetensors") ? 0 : 2) +
    (INDEX.test(file) ? 1 : 0);
  const [chosen, ...others] = files
    .filter((it) => INDEX.test(it) || WEIGHTS.test(it))
    .sort((a, b) => rank(a) - rank(b));
  if (chosen === undefined) {
    if (!files.some((file) => SHARD.test(file))) return undefined;
    throw unfinished(
      "missing-index",
      folder.name,
      "it has shards but not their index, which is written last",
    );
  }
  const source = listedFile(folder, chosen);
  const weights = INDEX.test(chosen)
    ? readShards(folder, chosen, readJsonObject(source))
    : readFile(source);
  if (others.length > 0)
    weights.metadata.set("read_from", `${chosen}, and not ${others.join(" or ")}`);
  return weights;
}
