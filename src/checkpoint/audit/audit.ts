import { Failure } from "../../failure";
import type { Kernels } from "../../numeric/kernels";
import { statistics as measure, type Statistics } from "../../numeric/statistics";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import { OFFLOAD_FORMAT } from "../layouts/offload";
import { roleOf } from "../roles";
import { pairScales } from "../scales";
import { ON_META } from "../torch/tensors";
import { unlikeAverage } from "./average";
import { dtypePolicy } from "./dtype-policy";
import { emptyOptimizer } from "./empty-optimizer";
import { type AuditFinding, finding, naming } from "./finding";
import { flushedMoments } from "./flushed-moments";
import { unreadPart } from "./gaps";
import { changedBytes, hugeWeights, negativeSquares } from "./impossible-values";
import { lostPrecision } from "./lost-precision";
import { lostWeights } from "./lost-weights";
import { nonFinite } from "./non-finite";
import { offload } from "./offload";
import { badScales, missingScales } from "./quantized";
import { collapsedScale, missingScaler } from "./scaler";
import { staleShards } from "./stale-shards";
import type { Measured, Rule, Subject } from "./subject";
import { noWeights, ungathered } from "./weights";
import { unwrittenValues } from "./zeros";

/** What was not read is never passed as clean. */
const unread: Rule = ({ checkpoint: { tensors: listed, unlisted = [], format } }) => {
  const tensors = [...listed, ...unlisted];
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
  changedBytes,
  negativeSquares,
  hugeWeights,
  unread,
  noWeights,
  ungathered,
  lostWeights,
  unlikeAverage,
  staleShards,
  emptyOptimizer,
  unwrittenValues,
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
  const subject = {
    ...settings,
    kernels,
    checkpoint,
    tensors: withStatistics(checkpoint.tensors, statistics),
    unlisted: withStatistics(checkpoint.unlisted ?? [], measureAll(kernels, checkpoint.unlisted)),
    scaled: pairScales(checkpoint),
  };
  return [
    ...(checkpoint.defects ?? []),
    ...RULES.flatMap((rule) => rule(subject)),
    ...(checkpoint.copies ?? []).flatMap((copy) => auditCopy(kernels, copy, settings.step)),
  ].sort((a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity));
}

function withStatistics(
  tensors: StoredTensor[],
  statistics: readonly (Statistics | undefined)[],
): Measured[] {
  return tensors.flatMap((tensor, index) => {
    const measured = statistics[index];
    return measured ? { role: roleOf(tensor), statistics: measured, ...tensor } : [];
  });
}

function measureAll(kernels: Kernels, tensors: StoredTensor[] = []) {
  return tensors.map((it) => (it.absent ? undefined : measure(kernels, it, () => {})));
}

/** A variant is there to have another dtype, so the configured one does not apply to it. */
function auditCopy(
  kernels: Kernels,
  { name, open }: NonNullable<Checkpoint["copies"]>[number],
  step?: number,
): AuditFinding[] {
  try {
    const copy = open();
    // The tensors that these findings name are not the listed ones.
    return audit(kernels, copy, measureAll(kernels, copy.tensors), { step }).map(
      ({ module, tensors, count, ...rest }) => ({ ...rest, message: `${name}: ${rest.message}` }),
    );
  } catch (error) {
    if (error instanceof Failure) return [unreadPart(error, name)];
    throw error;
  }
}
