// A save that has some weights, and shows that it should have more.
import { elementCount } from "../../numeric/tensor";
import { formatShape } from "../../protocol/format";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import { isDeepSpeedPart, SHARD } from "../layouts/file-names";
import { IN_MEMORY_FORMAT } from "../remote";
import { isParameterName, roleOf } from "../roles";
import { type AuditFinding, naming } from "./finding";
import { likelyMissingPart } from "./gaps";
import type { Rule, Subject } from "./subject";
import { holdsWeights, isUngathered } from "./weights";

const ANOTHER = "Until then, resume from another checkpoint.";

/** One finding, since a model that is left out shows in more than one way. */
export const lostWeights: Rule = (subject) => {
  const { checkpoint } = subject;
  const { name, format } = checkpoint;
  if (format === IN_MEMORY_FORMAT || SHARD.test(name) || isDeepSpeedPart(name)) return [];
  const found =
    emptyModel(checkpoint) ??
    strayMoments(checkpoint) ??
    lostMoment(checkpoint) ??
    lostAdapter(subject);
  // Otherwise another rule names the cause.
  return found && holdsWeights(checkpoint) && !checkpoint.tensors.some(isUngathered) ? [found] : [];
};

/** One parameter lacks one of Adam's moments. Several that do may have another algorithm. */
function lostMoment({ tensors }: Checkpoint): AuditFinding | undefined {
  const ownersOf = (moment: RegExp) =>
    new Set(tensors.flatMap(({ name }) => moment.exec(name)?.[1] ?? []));
  const [first, second] = [ownersOf(/^(.+)\.exp_avg$/), ownersOf(/^(.+)\.exp_avg_sq(_\w+)?$/)];
  const owners = new Set([...first, ...second]);
  const [odd, ...others] = [...owners].filter((it) => !(first.has(it) && second.has(it)));
  if (odd === undefined || others.length > 0 || owners.size < 3) return undefined;
  return likelyMissingPart(
    `"${odd}" has no ${first.has(odd) ? "exp_avg_sq" : "exp_avg"}, though every other parameter has both moments. The first update after a resume would fail.`,
    `Save the optimizer's state dict as it is. ${ANOTHER}`,
  );
}

/** What scripts call their networks. A loss, a transform or a head may have no state. */
const NETWORK =
  /^(net_?)?([dfgq]|gen(erator)?|dis(c|criminator)?|(en|de)coder|actor|critic|policy|teacher|student|backbone|unet|vae|transformer|adapter|lora|model|net(work)?|module|weights)(_?([ab]|\d+))?$/;

function isNetwork(key: string): boolean {
  const stem = key.toLowerCase().replace(/_?(state(_?dict)?|sd)$|^state(_?dict)?_/, "");
  // `text_encoder` and `value_net` are networks, and `model_args` is not.
  return NETWORK.test(stem) || /_(model|net(work)?|(en|de)coder)$/.test(stem);
}

/** Only beside another network's weights, since a configuration has the same keys. */
function emptyModel({ metadata, tensors }: Checkpoint): AuditFinding | undefined {
  for (const [path, value] of metadata) {
    if (value !== "{}") continue;
    const parent = path.slice(0, path.lastIndexOf(".") + 1);
    if (!isNetwork(path.slice(parent.length))) continue;
    if (!tensors.some(({ name }) => name.startsWith(parent) && isParameterName(name))) continue;
    return likelyMissingPart(
      `Its "${path}" is empty, though the rest has weights. A load that is not strict would leave that model as it was initialized.`,
      `See that each model's state dict is filled when it is saved. ${ANOTHER}`,
    );
  }
  return undefined;
}

/** State that has its parameter's shape, by its optimizer and its kind. */
const MOMENT = /^((?:.*\.)?)state\.\d+\.(exp_avg|exp_avg_sq|momentum_buffer|square_avg|sum)$/;
/** GaLore and its kin keep their moments in fewer dimensions. */
const PROJECTED = /state\.\d+\.\w*proj|param_groups\.\d+\.(rank|\w*proj\w*)/;

/**
 * Only within one `torch.save`: `save_pretrained` may split or fuse weights, and sharded optimizers
 * flatten them. Sizes are compared and not shapes, since Muon reshapes its moments.
 */
function strayMoments({ format, tensors, unlisted = [], metadata }: Checkpoint) {
  if (!/^(torch\.save|pickle)/.test(format)) return undefined;
  const kinds = grouped(
    tensors.filter((it) => MOMENT.test(it.name) && it.shape.filter((size) => size > 1).length > 1),
    ({ name }) => name.replace(MOMENT, "$1$2"),
  );
  if (kinds.size === 0) return undefined;
  const names = [...metadata.keys(), ...tensors.map(({ name }) => name)];
  if (names.some((name) => PROJECTED.test(name))) return undefined;

  const weights = grouped(
    [...tensors.filter((it) => roleOf(it) !== "optimizer"), ...unlisted],
    ({ shape }) => elementCount(shape),
  );
  for (const moments of kinds.values()) {
    const sizes = grouped(moments, ({ shape }) => elementCount(shape));
    const strays = [...sizes].flatMap(([size, all]) => all.slice(weights.get(size)?.length ?? 0));
    if (!strays[0]) continue;
    // A state dict's hook may save the same values in other pieces.
    const spare = [...weights].flatMap(([size, all]) =>
      all.filter(({ shape }) => shape.length > 1).slice(sizes.get(size)?.length ?? 0),
    );
    if (totalOf(spare) === totalOf(strays)) continue;
    return likelyMissingPart(
      `The optimizer has state for weights that are not here: none is left for ${naming(strays)}, of shape ${formatShape(strays[0].shape)}. A model or some layers were left out, or the optimizer is another model's.`,
      `Save every model that the optimizers train. If those weights are in another file, audit that too. ${ANOTHER}`,
    );
  }
  return undefined;
}

function grouped<Key>(tensors: StoredTensor[], keyOf: (tensor: StoredTensor) => Key) {
  const groups = new Map<Key, StoredTensor[]>();
  for (const tensor of tensors) {
    const key = keyOf(tensor);
    if (!groups.get(key)?.push(tensor)) groups.set(key, [tensor]);
  }
  return groups;
}

function totalOf(tensors: StoredTensor[]): number {
  return tensors.reduce((sum, { shape }) => sum + elementCount(shape), 0);
}

const LORA_A = /(^|[._])lora[._](A|down)(\.\w+)?(\.weight)?$/;
const LORA_B = /(^|[._])lora[._](B|up)(\.\w+)?(\.weight)?$/;
/** A warm-up from zero, and the steps that a loss scaler skips, are over by then. */
const SURELY_TRAINED = 50;

/** LoRA's B starts at zero, and while it is zero the adapter does nothing. */
function lostAdapter({ checkpoint, tensors, step = 0 }: Subject): AuditFinding | undefined {
  const downs = checkpoint.tensors.filter(({ name }) => LORA_A.test(name));
  if (downs.length === 0) return undefined;
  if (!checkpoint.tensors.some(({ name }) => LORA_B.test(name))) {
    return likelyMissingPart(
      `It has half of a LoRA adapter: ${naming(downs)}, but no B matrix.`,
      `Save both matrices of each layer. ${ANOTHER}`,
    );
  }
  const ups = tensors.filter(({ name }) => LORA_B.test(name));
  const isUntrained = ups.every(({ statistics }) => statistics.zeros === statistics.count);
  if (step < SURELY_TRAINED || ups.length === 0 || !isUntrained) return undefined;
  return likelyMissingPart(
    `It is of step ${step}, but every LoRA B matrix is zero, as before the first update: ${naming(ups)}. The adapter changes nothing.`,
    `See that the adapter that is saved is the one that trains, and that it gets gradients. ${ANOTHER}`,
  );
}
