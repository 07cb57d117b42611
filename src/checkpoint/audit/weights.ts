// Whether there are weights at all, and whether each was gathered before it was saved.
import { elementCount } from "../../numeric/tensor";
import { formatShape } from "../../protocol/format";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import { COMPANION, isDeepSpeedPart, SHARD } from "../layouts/file-names";
import { OFFLOAD_FORMAT } from "../layouts/offload";
import { IN_MEMORY_FORMAT } from "../remote";
import { isParameterName, roleOf } from "../roles";
import { finding, naming } from "./finding";
import type { Rule } from "./subject";

const GATHER =
  "Under ZeRO-3 or FSDP, gather the parameters before saving: pass accelerator.get_state_dict(model) as the state_dict. Until then, resume from another checkpoint.";
const MODEL_KEY = /^(\w*model\w*|\w*state_dict|net(work)?|module|weights|params)$/;
/** Unlike `model_args` or `model_ema`, these are never empty in a sound save. */
const WEIGHTS_KEY = /^(model|(model_)?state_dict|model_state)$/;

const isSaved = ({ format }: Checkpoint) => ![IN_MEMORY_FORMAT, OFFLOAD_FORMAT].includes(format);

function isWeight(tensor: StoredTensor): boolean {
  const { name, dtype, shape, affine } = tensor;
  if (elementCount(shape) === 0 || !["weight", "master"].includes(roleOf(tensor))) return false;
  const isQuantized = affine !== undefined || /weight|qdata|_blocks$/.test(name);
  return ["float", "complex"].includes(dtype.kind) || isQuantized || isParameterName(name);
}

/** A score or a statistic that was saved beside an optimizer is no model. */
export function holdsWeights({ tensors, metadata }: Checkpoint): boolean {
  if ([...metadata].some(([key, it]) => it === "{}" && WEIGHTS_KEY.test(key))) return false;
  const isEvident = ({ name, shape }: StoredTensor) => shape.length > 1 || isParameterName(name);
  if (tensors.some((it) => isEvident(it) && isWeight(it))) return true;
  // Scalars are step counts and the like, and say nothing of the parameters.
  const moments = tensors.filter((it) => it.shape.length > 0 && roleOf(it) === "optimizer");
  const sizes = new Set(moments.map(({ shape }) => elementCount(shape)));
  return tensors.some(
    (it) => isWeight(it) && (sizes.size === 0 || sizes.has(elementCount(it.shape))),
  );
}

export const noWeights: Rule = ({ checkpoint }) => {
  const { name, tensors, metadata, defects = [] } = checkpoint;
  if (!isSaved(checkpoint)) return [];
  if (SHARD.test(name) || isDeepSpeedPart(name)) return [onePart("one shard")];
  // The reader has then said which file is missing.
  if (holdsWeights(checkpoint) || defects.some(({ severity }) => severity === "error")) return [];
  const emptyKey = [...metadata].find(
    ([key, it]) => MODEL_KEY.test(key) && /^(\{\}|None)$/.test(it),
  );
  const isStateAlone =
    COMPANION.test(name) ||
    [...metadata.keys()].some((key) => key.startsWith("param_groups.")) ||
    /optim|sched|rng/i.test(name);
  if (isStateAlone && !emptyKey) return [onePart("no weights, and is one part")];
  if (tensors.some(isUngathered)) return [];
  const what = emptyKey ? `its "${emptyKey[0]}" is empty` : tensors.length === 0 && "it is empty";
  return [
    finding({
      kind: "no-weights",
      severity: "error",
      message: `It holds no weights${what ? `: ${what}` : ""}. A load that is not strict, as of an adapter, succeeds and changes nothing.`,
      fix: `See that the state dict is not empty when it is saved. ${GATHER}`,
    }),
  ];
};

function onePart(what: string) {
  return finding({
    kind: "one-part",
    severity: "info",
    message: `This file holds ${what} of a checkpoint.`,
    fix: "Audit the folder that holds it, or the file with the weights.",
  });
}

/** ZeRO-3 leaves a parameter with no values between steps, and FSDP leaves a flat piece of it. */
export function isUngathered(tensor: StoredTensor): boolean {
  const { name, shape, dtype } = tensor;
  if (shape.length !== 1 || dtype.kind !== "float" || roleOf(tensor) !== "weight") return false;
  const isLowRank = /(^|[._])lora[._](embedding_)?(A|B|up|down)(\.\w+)?(\.weight)?$/.test(name);
  return (isLowRank && !name.endsWith("bias")) || (shape[0] === 0 && isParameterName(name));
}

export const ungathered: Rule = ({ checkpoint }) => {
  const isShard = isDeepSpeedPart(checkpoint.name);
  const tensors = isSaved(checkpoint) && !isShard ? checkpoint.tensors.filter(isUngathered) : [];
  if (!tensors[0]) return [];
  const message = `The weights were saved while they were sharded across ranks: ${naming(tensors)} ${tensors.length > 1 ? "have shapes such as" : "has the shape"} ${formatShape(tensors[0].shape)}.`;
  return [
    finding({ kind: "ungathered-weights", severity: "error", message, fix: GATHER }, tensors),
  ];
};
