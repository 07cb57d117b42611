// The events from which incidents are worked out. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { event, Location } from "./event";
import { Count } from "./tensor-summary";

/** Where a process was. `step` is the first that it had not finished. */
const Position = {
  step: Count,
  /** "start", "between", "forward", "backward", "optimizer", "evaluation" or "checkpoint". */
  phase: v.string(),
  ...Location,
};

const Flag = v.optional(v.boolean(), false);

export const INCIDENT_EVENTS = [
  event("placement", {
    /** The torchft replica group. `start.rank` then counts within it. */
    replica: v.optional(v.string()),
    /** How often torchrun had restarted its workers. */
    restarts: v.optional(Count),
    /** Seconds to add to this process's times, to get those of the run folder's file system. */
    clockOffset: v.optional(v.number()),
  }),
  event("failure", {
    /** "exception", "memory" or "exit"; "peer" or "timeout" if it lost or waited for another rank. */
    kind: v.string(),
    error: v.string(),
    ...Position,
  }),
  event("signal", { signal: v.string(), ...Position }),
  event("stall", {
    ...Position,
    /** Since the process last moved. */
    seconds: v.number(),
    ended: Flag,
    /** It was saving, evaluating or held by the probe, which may take any time. */
    excused: Flag,
    /** Its stack shows that it waits for other ranks. */
    waiting: Flag,
    /** How many collectives it has launched. The rank that the others wait for has the fewest. */
    collectives: v.optional(Count),
  }),
  event("pace", {
    step: Count,
    steps: Count,
    /** The median seconds in each phase, over the `steps` steps before `step`. */
    optimizer: v.number(),
    between: v.number(),
    forward: v.number(),
    backward: v.number(),
    /** Under DDP, the part of `backward` after this rank had computed its own gradients. */
    exchange: v.optional(v.number()),
  }),
  event("restore", {
    /** "file", or "peer" for a heal. */
    source: v.string(),
    /** The step that training goes on from. Absent if nothing tells. */
    step: v.optional(Count),
    /** The steps that this process had finished. Absent if it had taken none. */
    from: v.optional(Count),
    /** What told the step: "saved", "counter", "optimizer", "name" or "torchft". */
    basis: v.optional(v.string()),
    path: v.optional(v.string()),
    peer: v.optional(v.string()),
    /** When the state had arrived. The event itself waits for the next update. */
    loadedAt: v.number(),
    ...Location,
  }),
  event("backfill", {
    /** Earlier steps that thinning had left out, each a `step` event without `type` and `seq`. */
    steps: v.array(v.record(v.string(), v.unknown())),
  }),
  event("quorum", { quorum: Count, step: Count, members: v.array(v.string()) }),
  event("commitFailed", { step: Count, error: v.optional(v.string()) }),
  event("supervision", { mesh: v.string(), report: v.string() }),
] as const;

export const PULSE_SUFFIX = ".pulse";

/** The first line of a pulse file, which a process overwrites as it goes. */
export const PulseSchema = v.object({
  time: v.number(),
  /** Steps finished. */
  step: Count,
  phase: v.string(),
  /** When the process last moved. */
  since: v.number(),
  /** Set if it exited, but could not say so in its record. */
  exitCode: v.optional(v.number()),
});
export type Pulse = v.InferOutput<typeof PulseSchema>;
