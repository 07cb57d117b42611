import * as v from "valibot";
import { Count, NamedTensorSchema } from "./tensor-summary";

export const FindingSchema = v.object({
  /** Unique within one process. A later finding with the same id replaces the earlier one. */
  id: Count,
  kind: v.string(),
  severity: v.picklist(["error", "warning", "info"]),
  message: v.string(),
  fix: v.string(),
  /** The first step on which it was seen. */
  step: v.optional(Count),
  rank: v.optional(Count),
  phase: v.optional(v.picklist(["forward", "backward", "optimizer", "checkpoint"])),
  model: v.optional(v.string()),
  /** A name from `named_modules()` or `named_parameters()`; "" is the model itself. */
  module: v.optional(v.string()),
  /** The other layers and parameters that have the same fault. */
  otherModules: v.optional(v.array(v.string())),
  /** The rank where it began, if this process only received the bad values. */
  fromRank: v.optional(Count),
  /** The finding there, which a rank alone does not identify among replicas. */
  fromFinding: v.optional(v.object({ process: v.string(), id: Count })),
  /** With `fromRank`: what this process found, if that could also be a second cause. */
  ownMessage: v.optional(v.string()),
  op: v.optional(v.string()),
  file: v.optional(v.string()),
  line: v.optional(Count),
  /** How many steps showed it, and the last of them. */
  count: v.optional(Count, 1),
  lastStep: v.optional(Count),
  /** The number of `step` in the log of a trainer that has a count of its own. */
  trainerStep: v.optional(Count),
  /** The operands and the result of `op`, or the tensors that show the fault. */
  evidence: v.optional(v.array(NamedTensorSchema), () => []),
  /** What followed from this cause, a sentence each. */
  consequences: v.optional(v.array(v.string()), () => []),
  /** The rest is of a `loss-spike`. Its cause is "batch", "weights", "precision" or "unknown". */
  cause: v.optional(v.string()),
  /** What changed the weights. */
  mechanism: v.optional(v.string()),
  /** Its own step, and those of later spikes that are only counted on it. */
  spikes: v.optional(v.array(Count)),
  /** Positions in the batch. */
  microBatch: v.optional(Count),
  samples: v.optional(v.array(Count)),
  tokens: v.optional(v.array(Count)),
  /** The path of the last save before a spike from which the run has not recovered. */
  checkpoint: v.optional(v.string()),
});
export type Finding = v.InferOutput<typeof FindingSchema>;
