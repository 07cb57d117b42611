// Lightning's checkpoint is one dict. Its sharded strategies write the model and the optimizers as
// a distributed checkpoint, and then the rest of the dict as meta.pt.
import type { AuditFinding } from "../audit/finding";
import { unfinishedSave, weightsOnly } from "../audit/gaps";
import type { Checkpoint } from "../checkpoint";
import { MAX_METADATA } from "../torch/contents";

export const LIGHTNING_REST = "meta.pt";

export const isLightnings = ({ metadata }: Checkpoint) => metadata.has("pytorch-lightning_version");

function topKeysOf({ tensors, metadata }: Checkpoint): string[] {
  const names = [...metadata.keys(), ...tensors.map(({ name }) => name)];
  return [...new Set(names.map((name) => name.replace(/\..*/s, "")))];
}

export function missingFromLightning(checkpoint: Checkpoint): AuditFinding[] {
  const keys = topKeysOf(checkpoint);
  const hasOptimizer = keys.some((key) => /^optimizer(_states|_\d+)?$/.test(key));
  // Only a checkpoint with many parameter groups has more metadata than is kept.
  const hasSchedulers = keys.includes("lr_schedulers") || checkpoint.metadata.size >= MAX_METADATA;
  if (hasOptimizer && hasSchedulers) return [];
  return [
    weightsOnly("Lightning saves it so with save_weights_only, and fit refuses to resume it"),
  ];
}

/** For a distributed checkpoint with no meta.pt. Lightning's is known by its keys and its name. */
export function missingLightningRest(checkpoint: Checkpoint): AuditFinding[] {
  const keys = topKeysOf(checkpoint);
  if (!keys.every((key) => /^(model|state_dict|optimizer_\d+)$/.test(key))) return [];
  if (keys.includes("optimizer_0")) return [unfinishedSave("Lightning", LIGHTNING_REST)];
  return checkpoint.name.endsWith(".ckpt")
    ? [
        weightsOnly(
          `it is an export, or a save of Lightning's that stopped before ${LIGHTNING_REST}`,
        ),
      ]
    : [];
}
