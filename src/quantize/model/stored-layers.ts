// Which of a checkpoint's matrices are the weights of linear layers. A file does not say what class
// a layer has, so this goes by names, shapes and what lies beside each weight.
import type { Checkpoint } from "../../checkpoint/checkpoint";
import { roleOf } from "../../checkpoint/roles";
import { quantizedWeights } from "../../checkpoint/scales";
import type { Tensor } from "../../numeric/tensor";

export interface StoredLayer {
  tensor: Tensor;
  /** The layer's name, without wrappers and without the key that the model was saved under. */
  module: string;
  /** Why torchao cannot convert it ("keep"), or why the file cannot tell ("unknown"). */
  objection?: { decision: "keep" | "unknown"; reason: string };
}

const OPTIMIZER_STATE =
  /(^|[./])(exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg|optimizer(_states?)?)([./]|$)/;
/** Averages of the weights, which no training step multiplies by. */
const AVERAGE = /(^|[._])(ema|swa|shadow|averaged)([._]\w*)?\./i;

const WRAPPER = /(^|\.)(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.)/g;
const SAVED_UNDER = /^((model_?)?state(_?dict)?|model|net|network|weights|params)\./;

const EMBEDDING =
  /embed|(^|_)(embs?|wte|wpe|wge|shared|lut|lookup|table|codebook|pos|positions?|tok|tokens?|vocab)\d*$|relative_attention_bias|rel_pos/i;
const LINEAR =
  /proj|linear|dense|classifier|qkv|(^|_)(head|fc|lin|attn|mlp|ffn?|out(put)?|gate|up|down|query|key|value|w?[qkvoi]|w)_?\d*$/i;

const keep = (reason: string) => ({ decision: "keep", reason }) as const;
const unknown = (reason: string) => ({ decision: "unknown", reason }) as const;
const parentOf = (name: string) => name.slice(0, Math.max(0, name.lastIndexOf(".")));

/** Matrices, and stacks of them as experts are. Vectors have no fp8 recipe. */
export function storedLayers(checkpoint: Checkpoint): StoredLayer[] {
  const scales = new Set(quantizedWeights(checkpoint).flatMap(({ parts }) => parts));
  const all = checkpoint.tensors.filter(
    (it) =>
      it.dtype.kind === "float" &&
      [2, 3].includes(it.shape.length) &&
      !OPTIMIZER_STATE.test(it.name) &&
      !scales.has(it),
  );
  // A file may well hold nothing but the copies.
  const trained = all.filter((it) => !AVERAGE.test(it.name) && roleOf(it) !== "master");
  const matrices = trained.length > 0 ? trained : all;

  const bare = (name: string) => name.replace(WRAPPER, "").replace(/^\./, "");
  const weights = matrices.filter(({ name }) => /(^|\.)weight$/.test(name));
  // transformers names the body of a model `model`, and writes no key around it.
  const isFlat = checkpoint.metadata.get("format") === "pt";
  const key = SAVED_UNDER.exec(bare(weights[0]?.name ?? ""))?.[0] ?? "";
  const skipped = !isFlat && weights.every(({ name }) => bare(name).startsWith(key)) ? key : "";

  const objectionTo = objector(checkpoint, weights, isFlat);
  return matrices.map((tensor) => {
    const name = bare(tensor.name);
    const inModel = name.startsWith(skipped) ? name.slice(skipped.length) : name;
    return {
      tensor,
      module: inModel.replace(/(^|\.)weight$/, ""),
      objection: objectionTo(tensor),
    };
  });
}

function objector({ tensors }: Checkpoint, weights: Tensor[], isFromTransformers: boolean) {
  const byName = new Map(tensors.map((it) => [it.name, it]));
  const beside = (name: string, other: string) => byName.get(name.replace(/[^.]*$/, other));
  const withExperts = new Set(
    tensors.flatMap(({ name }) => /^(.*?)\.?experts\./.exec(name)?.[1] ?? []),
  );
  const biased = weights.filter(({ name }) => beside(name, "bias")).length;

  return ({ name, shape }: Tensor): StoredLayer["objection"] => {
    const layer = parentOf(name.replace(WRAPPER, ""));
    const [own, bias] = [layer.replace(/.*\./, ""), beside(name, "bias")];
    if (shape.length === 3 && /expert|moe/i.test(name)) {
      return unknown("Only a live run shows whether these experts go through a grouped product.");
    }
    if (shape.length === 3 || !/(^|\.)weight$/.test(name) || bias?.shape.length === 2)
      return keep("It is not the weight of a linear layer, which is all that torchao converts.");
    // A list of embeddings numbers them. Those with a bias are projections that feed an embedding.
    if (!bias && EMBEDDING.test(layer.replace(/\.\d+$/, "").replace(/.*\./, "")))
      return keep("By its name it is an embedding, which is looked up and not multiplied.");
    const attention = parentOf(name).replace(/out_proj$/, "");
    if (own === "out_proj" && ["in", "q"].some((it) => byName.has(`${attention}${it}_proj_weight`)))
      return keep("nn.MultiheadAttention never calls this layer, so converting it does nothing.");
    if (/(^|\.)lora_[AB](\.|$)/.test(layer)) return keep("A LoRA adapter is too narrow to gain.");
    if (/^(gate|router)$/.test(own) && withExperts.has(parentOf(parentOf(name))))
      return keep("It routes tokens to experts, and a small error changes which they go to.");
    if (isFromTransformers && /(^|\.)experts\.\d+\./.test(name))
      return unknown("transformers may stack these experts when it loads them. Check a live run.");
    if (!bias && 2 * biased >= weights.length && !LINEAR.test(own))
      return unknown("Unlike most layers here it has no bias, so it may be an embedding.");
    return undefined;
  };
}
