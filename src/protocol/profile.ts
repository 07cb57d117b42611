// The events of the precision profiler. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { event, Location } from "./event";
import { FloatSchema } from "./json";
import { Count } from "./tensor-summary";

const list = <Item extends v.GenericSchema>(item: Item) => v.optional(v.array(item), () => []);

const Line = { file: v.string(), line: Count };
const Place = { ...Line, model: v.optional(v.string()), module: v.optional(v.string()) };

/** Lines that were run in float32 together, and the error or the share that was left. */
const RemedySchema = v.object({ lines: v.array(v.object(Line)), left: FloatSchema });

const LocalErrorSchema = v.object({
  ...Place,
  op: v.string(),
  wrong: Count,
  total: Count,
  /** The relative error of the worst sample. */
  worst: v.optional(FloatSchema),
  /** How many decisions flip with only the products rounded. */
  floor: v.optional(Count),
  remedy: v.optional(RemedySchema),
});

export const PROFILE_EVENTS = [
  event("profile", {
    step: Count,
    asked: v.optional(v.boolean(), false),
    /** It was made at a stop, from a replay of the model and its loss. */
    replayed: v.optional(v.boolean(), false),
    error: FloatSchema,
    floor: FloatSchema,
    dtypes: list(v.string()),
    /** Largest share first, each with the module in which it has most. */
    lines: v.array(
      v.object({
        ...Place,
        share: v.number(),
        ops: list(v.string()),
        errorInFloat32: v.optional(FloatSchema),
      }),
    ),
    /** Each line's share in each module. */
    sites: list(v.object({ ...Place, share: v.number() })),
    /** The shares come from a first-order estimate that did not add up on this step. */
    rough: v.optional(v.boolean(), false),
    remedy: v.optional(RemedySchema),
    /** The loss, or one weight's gradient, where only that is far off. */
    focus: list(v.object({ name: v.string(), error: FloatSchema, remedy: RemedySchema })),
    weights: list(v.object({ name: v.string(), error: FloatSchema })),
    withoutGradient: list(v.string()),
    flips: list(LocalErrorSchema),
    samples: list(LocalErrorSchema),
    state: list(
      v.object({
        ...Line,
        name: v.optional(v.string()),
        role: v.optional(v.string()),
        dtype: v.string(),
        kept: FloatSchema,
        drifted: v.optional(v.number()),
        carried: v.optional(v.boolean(), false),
      }),
    ),
    /** Frozen weights, and buffers of frozen layers, that changed in the step. */
    frozen: list(v.object({ name: v.string(), ...Location })),
    unseen: list(v.object({ what: v.string(), ...Location })),
    /** Whether running the recorded step again gave the live step's gradients. */
    faithful: v.optional(v.boolean(), true),
    /** It took more memory than training had. Only earlier probes allowed that. */
    exceededPeak: v.optional(v.boolean(), false),
    runs: v.optional(Count),
    seconds: v.optional(v.number()),
  }),
  event("profiling", {
    step: Count,
    /** "waiting", "recording", "running", "cancelled" or "failed". */
    state: v.string(),
    done: v.optional(v.number()),
    message: v.optional(v.string()),
  }),
] as const;

export type Profile = v.InferOutput<(typeof PROFILE_EVENTS)[0]>;
export type Profiling = v.InferOutput<(typeof PROFILE_EVENTS)[1]>;
export type ProfileLine = Profile["lines"][number];
export type SourceLine = Pick<ProfileLine, "file" | "line">;
