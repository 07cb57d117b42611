// A model's weights with the files that go with them, as `save_pretrained`, the Trainer and
// Accelerate's `save_state` write them.
import { Failure } from "../../failure";
import { unreadPart } from "../audit/gaps";
import { addDefects, type Checkpoint, emptyCheckpoint, include } from "../checkpoint";
import { readJsonObject, scalarsOf } from "../json";
import { readFile } from "../open-file";
import { nameByShape } from "../optimizer-names";
import { sortedNames } from "../order";
import { type Folder, listedFile } from "../source";
import { missingConfig } from "../trainers/pretrained";
import { missingFromSave } from "../trainers/save";
import { latestTag, readDeepSpeed } from "./deepspeed";
import { readDistributed } from "./distributed";
import {
  ACCELERATE_EXTRA,
  COMPANION,
  FSDP_FOLDER,
  isDeepSpeedPart,
  isDistributedPart,
  isModelFile,
  isSave,
  NUMBERED,
  TRAINER_STATE,
} from "./file-names";
import { readWeights } from "./weights";

const MAY_HOLD_TENSORS = /^[^.].*\.(safetensors|pt|pth|ckpt|bin|pkl)$/;

export function readBundle(folder: Folder): Checkpoint {
  const whole = readFiles(folder, isSave(folder));
  const parts = partsIn(folder);
  const engine = parts.find((name) => folder.folder(name).files().some(isDeepSpeedPart));
  for (const name of parts) {
    const part = folder.folder(name);
    if (part.files().some(isDeepSpeedPart)) {
      include(whole, readDeepSpeed(part), name === engine ? "deepspeed" : name);
    } else if (part.files().some(isDistributedPart)) {
      include(whole, readDistributed(part), FSDP_FOLDER.test(name) ? "" : name);
    } else include(whole, readFiles(part, true), name);
    whole.format = "model folder";
  }

  const state = folder.file(TRAINER_STATE);
  if (state) {
    whole.format = "Trainer checkpoint";
    const metadata = scalarsOf(readJsonObject(state));
    include(whole, { tensors: [], metadata, size: state.size }, "trainer_state");
  }
  return addDefects(whole, missingFromSave({ folder, parts, engine, metadata: whole.metadata }));
}

/** The folders that belong to the folder's own checkpoint: adapters, components, sharded state. */
export function partsIn(folder: Folder): string[] {
  const tag = latestTag(folder);
  const isWhole = isSave(folder);
  const parts = sortedNames(folder.folders()).filter((name) => {
    if (name === tag || name.startsWith(".") || !(isWhole || FSDP_FOLDER.test(name))) return false;
    const part = folder.folder(name);
    if (part.files().some(isDeepSpeedPart)) return tag === undefined || !NUMBERED.test(name);
    if (NUMBERED.test(name) || isSave(part)) return false;
    return part.files().some((file) => isModelFile(file) || isDistributedPart(file));
  });
  return tag ? [tag, ...parts] : parts;
}

/** The weights, and each other file under its stem. With `readsAll`, whatever its name. */
export function readFiles(folder: Folder, readsAll: boolean): Checkpoint {
  const weights = readWeights(folder);
  const whole = emptyCheckpoint(folder.name, weights?.format ?? "model folder");
  if (weights) include(whole, weights);

  for (const file of sortedNames(folder.files()).filter((it) => !isModelFile(it))) {
    const isUsual = COMPANION.test(file) || (readsAll && ACCELERATE_EXTRA.test(file));
    if (!isUsual && !(readsAll && MAY_HOLD_TENSORS.test(file))) continue;
    whole.format = "model folder";
    try {
      include(whole, readFile(listedFile(folder, file)), file.replace(/\.\w+$/, ""));
    } catch (error) {
      if (isUsual || !(error instanceof Failure)) throw error;
      addDefects(whole, [unreadPart(error)]);
    }
  }
  nameByShape(whole.tensors);
  return addDefects(whole, missingConfig(folder));
}
