// Which trainer wrote a folder, and so what a finished save of it holds.
import type { AuditFinding } from "../audit/finding";
import type { Checkpoint } from "../checkpoint";
import { hasAcceleratesFolder, TRAINER_ARGUMENTS } from "../layouts/file-names";
import type { Folder } from "../source";
import { missingFromAccelerate } from "./accelerate";
import { missingFromTrainer } from "./transformers";
import { missingFromUnknown } from "./unknown";

export interface Save {
  folder: Folder;
  /** The folders inside it that were read as its parts. */
  parts: string[];
  /** The one of them that DeepSpeed wrote. */
  engine?: string;
  metadata: Checkpoint["metadata"];
}

export function missingFromSave(save: Save): AuditFinding[] {
  const { folder, metadata } = save;
  const files = folder.files();
  if (files.some((file) => file.startsWith("random_states_"))) return missingFromAccelerate(save);
  const isTrainers =
    files.includes(TRAINER_ARGUMENTS) || metadata.has("trainer_state.is_world_process_zero");
  if (isTrainers) return missingFromTrainer(save);
  const isSharded = hasAcceleratesFolder(folder);
  // With FSDP's sharded state the Trainer saves no arguments.
  const isAtTrainersName = /^checkpoint-\d+$/.test(folder.name) && save.engine === undefined;
  if (isSharded && isAtTrainersName) return missingFromTrainer(save);
  return isSharded || files.includes("optimizer.bin")
    ? missingFromAccelerate(save)
    : missingFromUnknown(save);
}
