// The Trainer writes the model and its arguments; then, unless `save_only_model` is set, the
// optimizer, the scheduler, the scaler and each rank's random state; and last trainer_state.json.
import type { AuditFinding } from "../audit/finding";
import { missingPart, unfinishedSave, weightsOnly } from "../audit/gaps";
import { latestTag } from "../layouts/deepspeed";
import { isSave, TRAINER_STATE } from "../layouts/file-names";
import { hasOptimizer, hasWeights, joined, missingRanks, OTHER_RANDOM_NUMBERS } from "./parts";
import type { Save } from "./save";

export function missingFromTrainer(save: Save): AuditFinding[] {
  const { folder, metadata } = save;
  if (!isSave(folder)) return [weightsOnly("it is the model that the Trainer's save_model wrote")];
  if (!folder.file(TRAINER_STATE)) return [unfinishedSave("the Trainer", TRAINER_STATE)];
  const weights = hasWeights(save) ? [] : [missingPart("the weights", "the Trainer refuses it")];
  return metadata.get("training_args.save_only_model") === "true"
    ? [...weights, weightsOnly("the Trainer saved it with save_only_model")]
    : [...weights, ...missingState(save), ...missingRandomState(save)];
}

function* missingState(save: Save): Iterable<AuditFinding> {
  const { folder, engine, metadata } = save;
  const hasScheduler = folder.files().includes("scheduler.pt");
  if (engine !== undefined) {
    if (!latestTag(folder)) {
      yield missingPart("a file `latest` that names DeepSpeed's folder", "the Trainer refuses it");
    }
    if (!hasScheduler && metadata.get("deepspeed.lr_scheduler") === "None") {
      yield missingPart("scheduler.pt", "the Trainer fails to load it");
    }
    return;
  }
  if (!hasOptimizer(save) || !hasScheduler) {
    const names = [hasOptimizer(save) || "the optimizer's state", hasScheduler || "scheduler.pt"];
    yield missingPart(
      joined(names.filter((it) => it !== true)),
      "the Trainer would go on with a fresh optimizer and schedule, and not say so",
    );
  }
  // Only FSDP's full state goes by the name optimizer.bin.
  if (folder.file("optimizer.bin") && !folder.file("pytorch_model_fsdp.bin")) {
    yield missingPart("pytorch_model_fsdp.bin", "under FSDP the Trainer loads its weights from it");
  }
}

function missingRandomState(save: Save): AuditFinding[] {
  const { folder, metadata } = save;
  const ranks = Number(metadata.get("training_args.distributed_state.num_processes"));
  const files = folder.files();
  const isNumbered = files.some((file) => /^rng_state_\d+\.pth$/.test(file));
  // Each node then has a folder of its own, with only its ranks' files.
  if (isNumbered && metadata.get("training_args.save_on_each_node") === "true") return [];
  const missing =
    isNumbered || ranks > 1
      ? missingRanks(save, (rank) => `rng_state_${rank}.pth`, ranks || 0)
      : ["rng_state.pth"].filter((file) => !files.includes(file));
  return missing.length > 0 ? [missingPart(joined(missing), OTHER_RANDOM_NUMBERS)] : [];
}
