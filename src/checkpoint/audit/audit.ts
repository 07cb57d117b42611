import type { Kernels } from "../../numeric/kernels";
import type { Statistics } from "../../numeric/statistics";
import type { Checkpoint } from "../checkpoint";
import { OFFLOAD_FORMAT } from "../layouts/offload";
import { roleOf } from "../roles";
import { pairScales } from "../scales";
import { ON_META } from "../torch/tensors";
import { dtypePolicy } from "./dtype-policy";
import { type AuditFinding, finding, naming } from "./finding";
import { flushedMoments } from "./flushed-moments";
import { lostPrecision } from "./lost-precision";
import { nonFinite } from "./non-finite";
import { offload } from "./offload";
import { badScales, missingScales } from "./quantized";
import { collapsedScale, missingScaler } from "./scaler";
import type { Rule, Subject } from "./subject";

/** What was not read is never passed as clean. */
const unread: Rule = ({ checkpoint: { tensors, format } }) => {
  const meta = tensors.filter(({ absent }) => absent === ON_META);
  // An offload folder's reader has reported its missing files already.
  const others =
    format === OFFLOAD_FORMAT ? [] : tensors.filter(({ absent }) => absent && absent !== ON_META);
  return [
    meta.length > 0
      ? finding(
          {
            kind: "missing-values",
            severity: "error",
            message: `No values were saved for ${naming(meta)}, because ${ON_META}, as offloaded parameters are.`,
            fix: "Save with save_pretrained or Accelerator.save_model, which fetch offloaded weights.",
          },
          meta,
        )
      : [],
    others.length > 0
      ? finding(
          {
            kind: "not-checked",
            severity: "info",
            message: `The values of ${naming(others)} were not checked: ${others[0]?.absent}.`,
            fix: "To check them, audit a local file that holds them as plain tensors.",
          },
          others,
        )
      : [],
  ].flat();
};

const RULES = [
  nonFinite,
  unread,
  flushedMoments,
  collapsedScale,
  missingScaler,
  lostPrecision,
  missingScales,
  badScales,
  dtypePolicy,
  offload,
];

const SEVERITIES = ["error", "warning", "info"];

/** `statistics` are in the order of the checkpoint's tensors. The worst findings come first. */
export function audit(
  kernels: Kernels,
  checkpoint: Checkpoint,
  statistics: readonly (Statistics | undefined)[],
  settings: Pick<Subject, "step" | "dtype" | "model">,
): AuditFinding[] {
  const tensors = checkpoint.tensors.flatMap((tensor, index) => {
    const measured = statistics[index];
    return measured ? { role: roleOf(tensor), statistics: measured, ...tensor } : [];
  });
  const subject = { ...settings, kernels, checkpoint, tensors, scaled: pairScales(checkpoint) };
  return [...(checkpoint.defects ?? []), ...RULES.flatMap((rule) => rule(subject))].sort(
    (a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity),
  );
}
