// A checkpoint does not say what its tensors are for, so this goes by their names.
import { elementCount, type Tensor } from "../numeric/tensor";

export type Role = "weight" | "master" | "optimizer" | "buffer" | "scale" | "bookkeeping";

const RULES: [Role, RegExp][] = [
  // First, because a scheduler object or a callback may be what holds the optimizer.
  ["optimizer", /(^|\.)((max_)?exp_avg\w*|momentum_buffer|square_avg)$/],
  [
    "bookkeeping",
    /^(deepspeed\.)?(callbacks|loops|history|metrics?|results|message_hub|logs?|rngs?|rng_states?(_\d+)?|random_states_\d+|(lr_)?schedulers?|hyper_parameters|training_args|sampler(_\d+)?|dl_state_dict(_\d+)?)(\.|$)/,
  ],
  ["optimizer", /(^|\.)(optim(izer)?s?|opt)(_\w+)?\.|(^|\.)(state|param_groups)\.\d+\./],
  ["master", /^(deepspeed\.)?(mp_rank_\d+\.)?master(_\w+)?\./],
  ["scale", /(_scale(s|_inv|_2)?|zero_point|\.scales|amax\w*|\.scale_weight)$/],
  [
    "buffer",
    /(^|[._])(running_\w+|num_batches_tracked|inv_freq|freqs\w*|\w*mask\w*|masked_bias|(cos|sin)_cached|pe|slopes|alibi\w*|(min|max)_vals?)$/,
  ],
];

/** What a training loop saves about itself. "Best so far" starts at infinity. */
const FIGURE =
  /(^|[._])(best|loss|losses|score|metric|acc|accuracy|ppl|perplexity|min|max|step|epoch|lr)([._]|$)/;
const MAX_FIGURE_VALUES = 1;
/** The same figures, kept for every step or epoch. */
const HISTORY =
  /(^|[._])(losses|accuracies|(loss|acc|accuracy|metric|ppl|lr|norm)s?_(history|curve|log))$/;
/** Scores for each class, which are NaN for a class that did not occur. */
const SCORES = /(^|[._])(m?iou|f1|auc|auroc|ap|recall|dice|acc|accuracy)s?$/;

export function roleOf({ name, shape }: Pick<Tensor, "name" | "shape">): Role {
  const lower = name.toLowerCase();
  // Models have layers called `metric`, `loops` and `opt_proj` too.
  const isLayer = /\.(weight|bias)$/.test(lower) && !/(^|\.)optimizer/.test(lower);
  const rules = isLayer ? RULES.filter(([role]) => role === "master") : RULES;
  const role = rules.find(([, pattern]) => pattern.test(lower))?.[0];
  if (role) return role;
  const isFigure =
    elementCount(shape) <= MAX_FIGURE_VALUES && FIGURE.test(lower) && !isParameterName(name);
  const isScores = shape.length === 1 && SCORES.test(lower);
  return isFigure || isScores || HISTORY.test(lower) ? "bookkeeping" : "weight";
}

/** Whether the name is surely a learned parameter's. The role "weight" is only a default. */
export function isParameterName(name: string): boolean {
  return /(^|[._])(weight|bias|kernel|proj)(_\w+)?$/.test(name);
}
