// The events of a process that is one of several. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { event } from "./event";
import { Count } from "./tensor-summary";

export const RANK_EVENTS = [
  event("layout", {
    /** From the process group, so it stands above the `start` event's guess. */
    rank: Count,
    worldSize: v.optional(Count),
    /** Its ranges and `gradNorm` are of its own shard, and `unclippedGradNorm` is of them all. */
    sharded: v.optional(v.boolean(), false),
    /** The `count` ranks that give the same `first` hold one whole model between them. */
    shards: v.optional(v.object({ first: Count, count: Count })),
  }),
  event("verification", {
    /** The first update after the recovery, or the one before which replicas were compared. */
    step: Count,
    after: v.picklist(["resume", "heal", "routine"]),
    against: v.picklist(["saved", "replicas"]),
    outcome: v.picklist(["same", "differs", "unverified"]),
    message: v.string(),
    /** How many were compared, and the first of those that differ. */
    tensors: v.optional(Count, 0),
    differing: v.optional(v.array(v.string()), () => []),
    /** The dtype that they had been rounded to, where that is the whole difference. */
    rounded: v.optional(v.string()),
    finding: v.optional(Count),
  }),
] as const;
