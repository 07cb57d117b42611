// A save that has a place for the optimizer's state, and nothing in it.
import { likelyMissingPart, weightsOnly } from "./gaps";
import type { Rule } from "./subject";

const OPTIMIZER_KEY = /^(optim(izer)?|opt)(_state(_dict)?)?$/;
/** Plain SGD keeps no state. An optimizer with `betas` has some from its first update on. */
const BETAS = /^(.+)\.param_groups\.0\.betas$/;

export const emptyOptimizer: Rule = ({ checkpoint: { metadata, defects = [] }, tensors, step }) => {
  if (defects.length > 0 || tensors.some(({ role }) => role === "optimizer")) return [];
  const keys = [...metadata.keys()];
  const emptied = keys.find(
    (key) => OPTIMIZER_KEY.test(key) && /^(\{\}|None)$/.test(metadata.get(key) ?? ""),
  );
  const hasGroups = keys.some((key) => key.includes("param_groups."));
  if (emptied && !hasGroups) return [weightsOnly(`its "${emptied}" is empty`)];

  const fresh = keys
    .flatMap((key) => BETAS.exec(key)?.[1] ?? [])
    .find((owner) => metadata.get(`${owner}.state`) === "{}");
  if (!fresh || !step) return [];
  return [
    likelyMissingPart(
      `It is of step ${step}, but "${fresh}.state" is empty, as before the first update. A resumed run would start its moments again, and not say so.`,
      "See that the optimizer that is saved is the one that steps. Until then, resume from another checkpoint.",
    ),
  ];
};
