import { chunksOf } from "../../numeric/values";
import { counted } from "../../protocol/format";
import { isParameterName, type Role } from "../roles";
import { type AuditFinding, finding, naming } from "./finding";
import type { Measured, Rule, Subject } from "./subject";

const EARLIER = "Resume from the last clean checkpoint, which an audit of the whole folder names.";

const WEIGHTS = { kind: "non-finite-weights", severity: "error", fix: EARLIER } as const;

const GROUPS = {
  weight: { ...WEIGHTS, what: "The weights hold" },
  master: { ...WEIGHTS, what: "The fp32 master weights hold" },
  scale: { ...WEIGHTS, what: "The scales hold" },
  buffer: {
    kind: "non-finite-buffer",
    severity: "error",
    what: "The buffers hold",
    fix: "Reset these buffers, or resume from an earlier checkpoint.",
  },
  optimizer: {
    kind: "non-finite-optimizer-state",
    severity: "error",
    what: "The optimizer's state holds",
    fix: "The next update would corrupt or freeze those weights. Start a fresh optimizer, or resume from an earlier checkpoint.",
  },
  bookkeeping: {
    kind: "non-finite-record",
    severity: "info",
    what: "The run's own records hold",
    fix: "Resuming does not use these values, but see whether the run had already gone wrong.",
  },
  unsure: {
    kind: "negative-infinity",
    severity: "info",
    what: "What may be a mask, or log-probabilities, holds",
    fix: "If these are learned values, resume from an earlier checkpoint.",
  },
} satisfies Record<
  Role | "unsure",
  Pick<AuditFinding, "kind" | "severity" | "fix"> & { what: string }
>;

export const nonFinite: Rule = (subject) => {
  const affected = [...subject.tensors, ...subject.unlisted]
    .filter(({ statistics }) => statistics.nan + statistics.inf > 0)
    .map((tensor) => ({ tensor, group: groupOf(subject, tensor) }));
  return Object.entries(GROUPS).flatMap(([name, { what, ...fields }]) => {
    const tensors = affected.filter(({ group }) => group === name).map(({ tensor }) => tensor);
    if (tensors.length === 0) return [];
    const total = (key: "nan" | "inf") => tensors.reduce((sum, it) => sum + it.statistics[key], 0);
    const counts = [
      total("nan") && counted(total("nan"), "NaN", "NaN"),
      total("inf") && counted(total("inf"), "Inf", "Inf"),
    ];
    const message = `${what} ${counts.filter(Boolean).join(" and ")}, in ${naming(tensors)}.`;
    return finding({ ...fields, message }, tensors);
  });
};

/** How bad a tensor's NaN or Inf are. Undefined where infinities are meant. */
export function nonFiniteSeverity(subject: Pick<Subject, "kernels">, tensor: Measured) {
  const group = groupOf(subject, tensor);
  return group && GROUPS[group].severity;
}

/** What is named like one of the run's records, and yet goes back into training. */
function loadedAs(tensor: Measured): Role | undefined {
  const { name, statistics, isPythonNumbers, isInStateDict } = tensor;
  if (isInStateDict) return "buffer";
  if (/scheduler.*lrs?$/i.test(name)) return "optimizer";
  // A Python number there is an object's own note, and not in the state dict.
  if (/^(model|module|(model_)?state_dict)\./.test(name) && !isPythonNumbers) return "buffer";
  const isAverage = /(^|[._])(ema|shadow|average_model|weights|params)([._]|$)/i.test(name);
  return isAverage && statistics.count > 1 && !/loss/i.test(name) ? "weight" : undefined;
}

/** Undefined where infinities are meant. */
function groupOf(
  { kernels }: Pick<Subject, "kernels">,
  tensor: Measured,
): keyof typeof GROUPS | undefined {
  const { name, role, shape, statistics } = tensor;
  if (role === "bookkeeping" && statistics.nan > 0) return loadedAs(tensor) ?? role;
  if (tensor.isPythonNumbers) return groupOfNumbers(tensor);
  if (statistics.nan > 0) return role;
  // Running extremes, such as a quantization observer's, start at infinity.
  if (role === "bookkeeping" || /(^|[._])(min|max)(_val(ue)?s?)?$/.test(name)) return undefined;
  // nanoGPT and its kin call their causal mask `bias`.
  const isLearned = isParameterName(name) && !(name.endsWith("bias") && shape.length >= 2);
  if (isLearned || /running_/.test(name) || (role !== "weight" && role !== "buffer")) return role;
  for (const { values } of chunksOf(kernels, tensor)) if (values.includes(Infinity)) return role;
  const isZeroElsewhere =
    statistics.zeros > 0 && statistics.zeros + statistics.inf === statistics.count;
  return role === "buffer" || isZeroElsewhere ? undefined : "unsure";
}

/** Settings and results are not loaded into the model, and Inf in a setting means "no limit". */
function groupOfNumbers({ name, role, shape, statistics }: Measured): Role | undefined {
  const owner = name.replace(/(\.\d+)+$/, "");
  const isList = role === "weight" && shape[0] !== 1 && !name.includes("loss");
  if (statistics.nan > 0) {
    return role === "optimizer" || (isList && isParameterName(owner)) ? role : "bookkeeping";
  }
  if (isList && /(^|\.)(weight|kernel)$/.test(owner)) return role;
  return /param_groups\.\d+\.lr$/.test(name) ? "optimizer" : undefined;
}
