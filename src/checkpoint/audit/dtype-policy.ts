import { shortDtype } from "../../protocol/format";
import { OFFLOAD_FORMAT } from "../layouts/offload";
import { IN_MEMORY_FORMAT } from "../remote";
import { finding, naming } from "./finding";
import { isModelWeight, type Rule } from "./subject";

/** Step 0 is exempt, because a run may start from weights that were published in any dtype. */
export const dtypePolicy: Rule = ({ checkpoint, tensors, scaled, step, dtype }) => {
  const isSave = ![OFFLOAD_FORMAT, IN_MEMORY_FORMAT].includes(checkpoint.format);
  if (dtype === undefined || step === 0 || !isSave) return [];
  const scales = new Set(
    [...scaled.values()].flatMap(({ factors }) => factors.map((it) => it.tensor.name)),
  );
  const others = tensors.filter(
    (it) => isModelWeight(it) && it.dtype.name !== dtype && !scales.has(it.name),
  );
  if (others.length === 0) return [];
  const found = [...new Set(others.map((it) => shortDtype(it.dtype.name)))].join(" and ");
  const when = step === undefined ? "Unless this is step 0" : `At step ${step}`;
  const note =
    found.includes("fp16") && dtype === "bfloat16"
      ? " fp16 is as wide as bf16, but a different format."
      : "";
  return [
    finding(
      {
        kind: "dtype-policy",
        severity: step === undefined ? "warning" : "error",
        message: `${when}, the weights must be ${shortDtype(dtype)}, but there is ${found} in ${naming(others)}.${note} Loading casts without complaint.`,
        fix: `Save in ${shortDtype(dtype)}, or change the configured dtype.${step === undefined ? " The checkpoint does not give its step: pass --step." : ""}`,
      },
      others,
    ),
  ];
};
