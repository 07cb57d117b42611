// DeepSpeed writes the model's files, then each rank's optimizer state, and last the file `latest`
// in the folder above.
import type { AuditFinding } from "../audit/finding";
import { likelyMissingPart, missingPart, unfinishedSave, weightsOnly } from "../audit/gaps";
import type { Checkpoint } from "../checkpoint";
import { differentSteps } from "../layouts/mixed-saves";
import { isSize } from "../limits";
import type { Folder } from "../source";
import { countIn } from "../step";
import type { Archive } from "../torch/archive";
import { dig, itemsOf } from "../torch/pickled";
import { tensorOf } from "../torch/tensors";
import { isLightnings } from "./lightning";

const FAILS = "DeepSpeed cannot resume without that";

/** `models` has the first file of each model-parallel rank. */
export function missingFromDeepSpeed(folder: Folder, models: Archive[]): AuditFinding[] {
  const files = folder.files();
  const [model] = models;
  if (!model) return [missingPart("mp_rank_00_model_states.pt", FAILS)];
  const ranks = dig(model.root, "mp_world_size");
  if (isSize(ranks) && models.length < ranks) {
    const part = `the model_states.pt of ${ranks - models.length} of its ${ranks} model-parallel ranks`;
    return [missingPart(part, FAILS)];
  }
  return models.flatMap(({ name, root }) => {
    const rank = /mp_rank_\d+/.exec(name)?.[0];
    if (files.some((file) => file.endsWith(`${rank}_optim_states.pt`))) return [];
    // It lists the shapes only so that ZeRO's partitions can be cut.
    if (dig(root, "param_shapes")) {
      return missingPart(`every zero_pp_rank_*_${rank}_optim_states.pt`, FAILS);
    }
    return dig(root, "optimizer") ? [] : weightsOnly("DeepSpeed's engine had no optimizer");
  });
}

/** Every rank counts the same steps. An optimizer counts no more than its engine, and skips some. */
export function ofOtherSteps(files: Archive[]): AuditFinding[] {
  const counts = (stepOf: (file: Archive) => unknown) =>
    files.flatMap((file): [string, number][] => {
      const step = stepOf(file);
      return isSize(step) ? [[file.name, step]] : [];
    });
  const [engines, optimizers] = [
    counts(({ root }) => dig(root, "global_steps")),
    counts(updatesIn),
  ];
  const [engine, optimizer] = [engines[0], optimizers[0]];
  const ahead = engine && optimizer && optimizer[1] > engine[1] ? [engine, optimizer] : [];
  return [engines, optimizers, ahead].flatMap((it) => differentSteps(it)).slice(0, 1);
}

/** The count of a ZeRO rank's inner optimizer, which has it for each vector or for each group. */
function updatesIn(file: Archive): unknown {
  const zero = dig(file.root, "optimizer_state_dict");
  const inner = dig(zero, "base_optimizer_state") ?? dig(zero, "optimizer_state_dict");
  const step =
    dig(inner, "state", 0, "step") ?? dig(itemsOf(dig(inner, "param_groups"))?.[0], "step");
  const counter = tensorOf(file, step);
  return counter ? countIn(counter) : step;
}

/** Without `latest`, only a caller that names the tag gets this save. `latest` is its text. */
export function missingLatest(
  checkpoint: Checkpoint,
  tag: string,
  latest: string | undefined,
): AuditFinding[] {
  if (latest === tag) return [];
  if (isLightnings(checkpoint)) return [unfinishedSave("DeepSpeed", "The file `latest`")];
  const stepOf = (name: string) => Number(/(\d+)$/.exec(name)?.[1]);
  if (latest && !(stepOf(latest) < stepOf(tag))) return [];
  const state = latest ? `still names ${latest}` : "is missing or empty";
  return [
    likelyMissingPart(
      `The file \`latest\` beside it, which DeepSpeed writes at the end, ${state}. So load_checkpoint would ${latest ? "load that save" : "load nothing"}, unless it is given a tag.`,
      `Pass tag="${tag}", or write ${tag} into \`latest\`.`,
    ),
  ];
}
