// `save_state` writes the models, optimizers, schedulers, samplers and the scaler; then each rank's
// random state; and last the objects that were registered for checkpointing. Nothing records how
// many of each there are.
import type { AuditFinding } from "../audit/finding";
import { likelyMissingPart, missingPart, unfinishedSave } from "../audit/gaps";
import { hasOptimizer, hasWeights, joined, missingRanks, OTHER_RANDOM_NUMBERS } from "./parts";
import type { Save } from "./save";
import { missingSincePrevious } from "./siblings";

const FAILS = "Accelerate's load_state fails without that";

export function missingFromAccelerate(save: Save): AuditFinding[] {
  const files = save.folder.files();
  if (!files.some((file) => file.startsWith("random_states_"))) {
    return [unfinishedSave("Accelerate", "random_states_0.pkl")];
  }
  const ranks = Number(save.metadata.get("deepspeed.dp_world_size")) || 0;
  const random = missingRanks(save, (rank) => `random_states_${rank}.pkl`, ranks);
  const custom = missingRanks(save, (index) => `custom_checkpoint_${index}.pkl`);
  const certain = [
    // A hook may save the model under a name of its own.
    hasWeights(save) ||
    files.some((file) => /\.(safetensors|pth?|ckpt)$/.test(file) && file !== "scaler.pt")
      ? []
      : missingPart("the weights", FAILS),
    hasOptimizer(save) ? [] : missingPart("the optimizer's state", FAILS),
    random.length > 0 ? missingPart(joined(random), OTHER_RANDOM_NUMBERS) : [],
    custom.length > 0 ? missingPart(joined(custom), FAILS) : [],
  ].flat();
  if (certain.length > 0) return certain;
  const likely = missingSincePrevious(save.folder);
  return likely.length > 0 ? likely : missingScheduler(save);
}

/** A scheduler leaves `initial_lr` in its optimizer. */
function missingScheduler({ folder, metadata }: Save): AuditFinding[] {
  const isSaved = folder.files().some((file) => /sched|^custom_checkpoint/.test(file));
  if (isSaved || !metadata.has("optimizer.param_groups.0.initial_lr")) return [];
  return [
    likelyMissingPart(
      "Its optimizer has a learning rate scheduler, but there is no scheduler.bin, so the schedule would start again.",
      "Pass the scheduler to accelerator.prepare, or restore it yourself on resume.",
    ),
  ];
}
