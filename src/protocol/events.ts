// The events of one trainer process, the same on the socket and in the run record.
// docs/protocol.md gives their meaning.
import * as v from "valibot";
import { DEBUG_EVENTS } from "./debug-events";
import { event, Location } from "./event";
import { FindingSchema } from "./finding";
import { INCIDENT_EVENTS } from "./incident-events";
import { FloatSchema } from "./json";
import { PROFILE_EVENTS } from "./profile";
import { RANK_EVENTS } from "./rank-events";
import { Count, NamedTensorSchema, TensorSummarySchema } from "./tensor-summary";

export const RECORD_FORMAT = 1;
export const RECORD_SUFFIX = ".ulpscope.jsonl";

const Tensors = v.optional(v.array(NamedTensorSchema), () => []);

const LayerSchema = v.object({
  module: v.string(),
  class: v.string(),
  parameterCount: Count,
  /** The line that attached it to its parent, as in `self.down = nn.Linear(...)`. */
  ...Location,
});

const ParameterSchema = v.object({
  ...NamedTensorSchema.entries,
  /** Without the loss scale. */
  gradient: v.optional(TensorSummarySchema),
  /** The optimizer's state for this parameter. */
  state: Tensors,
});

const LayerMeasuresSchema = v.object({
  module: v.string(),
  /** Its place among the layers, by when their first calls returned. */
  order: v.optional(Count),
  /** The dtype in which the layer's own arithmetic ran. Absent for a container. */
  compute: v.optional(v.string()),
  /** The low-precision recipe that the layer already trains with, which its dtypes hide. */
  recipe: v.optional(v.string()),
  /** The rows that each expert got in the layer's first grouped product. */
  tokensPerExpert: v.optional(v.array(Count)),
  inputs: Tensors,
  outputs: Tensors,
  /** As backward holds it, so with the loss scale. */
  outputGradient: v.optional(TensorSummarySchema),
  parameters: v.optional(v.array(ParameterSchema), () => []),
  buffers: Tensors,
  /** The line that called it. */
  ...Location,
});

/** A module call on the way to the stop; without `module`, a function of the script. */
const FrameSchema = v.object({
  name: v.string(),
  model: v.optional(v.string()),
  module: v.optional(v.string()),
  ...Location,
});

const Settings = v.record(v.string(), v.union([v.string(), v.number(), v.boolean()]));

const EVENTS = [
  event("start", {
    /** How often the record has been replaced by one with fewer old metrics. */
    thinned: v.optional(Count),
    format: Count,
    process: v.string(),
    rank: Count,
    worldSize: Count,
    host: v.string(),
    /** Which boot of the host, and when that was on this process's clock. */
    boot: v.optional(v.object({ id: v.string(), time: v.number() })),
    pid: Count,
    /** The process that forked, spawned or launched this worker. */
    parent: v.optional(v.string()),
    /** What tells a restart from a new job. Without it, a process belongs to the latest run. */
    launch: v.optional(
      v.object({
        /** A hash of the command line and the script's text. */
        command: v.string(),
        /** The same for all the workers of one torchrun. */
        agent: v.optional(v.string()),
        slurmJob: v.optional(v.string()),
        requeues: v.optional(Count),
      }),
    ),
    script: v.string(),
    cwd: v.string(),
    versions: v.record(v.string(), v.string()),
  }),
  event("model", {
    model: v.string(),
    /** Parents come before their children. The first is the model itself, with the path "". */
    layers: v.array(LayerSchema),
  }),
  event("step", {
    step: Count,
    /** Which of the step's optimizers, from 0 in the order they ran. */
    optimizer: v.optional(Count, 0),
    loss: v.optional(FloatSchema),
    gradNorm: v.optional(FloatSchema),
    unclippedGradNorm: v.optional(FloatSchema),
    /** This rank's shards of the gradients that were not clipped, which the above then lacks. */
    leftOutGradNorm: v.optional(FloatSchema),
    lossScale: v.optional(FloatSchema),
    /** The largest of the optimizer's groups. */
    learningRate: v.optional(FloatSchema),
    skipped: v.optional(v.boolean(), false),
    /** These two are measured on some audited steps. The shares are of the squared norm. */
    gradientShares: v.optional(v.array(v.object({ layer: v.string(), share: v.number() }))),
    attentionLogit: v.optional(FloatSchema),
  }),
  event("layers", { step: Count, model: v.string(), layers: v.array(LayerMeasuresSchema) }),
  event("settings", {
    step: Count,
    /** What has changed may have done so on any step from this one on. Absent in the first. */
    since: v.optional(Count),
    versions: v.optional(Settings),
    flags: v.optional(Settings),
    layers: v.optional(
      v.array(v.object({ model: v.string(), module: v.string(), values: Settings })),
    ),
  }),
  event("finding", { finding: FindingSchema }),
  event("checkpoint", {
    action: v.picklist(["save", "load"]),
    path: v.string(),
    step: Count,
    /** Of the saved file, or of a folder's `.metadata`. A rename leaves it as it is. */
    identity: v.optional(v.object({ size: Count, modified: v.number(), inode: v.string() })),
    ...Location,
  }),
  event("gap", {
    /** A later gap with the same part replaces the earlier one. */
    part: v.string(),
    message: v.string(),
    /** The first step that it concerns. */
    step: v.optional(Count),
    /** Whole steps ran unchecked. Otherwise only a part of them, such as layer ranges, is missing. */
    unwatched: v.optional(v.boolean()),
  }),
  event("stopped", {
    /** "entry", "pause" or "fault". A reader treats any other like "pause". */
    reason: v.string(),
    step: Count,
    finding: v.optional(Count),
    /** Innermost first. */
    frames: v.array(FrameSchema),
  }),
  event("resumed", { reason: v.string() }),
  event("end", { steps: Count, exitCode: v.optional(v.number()), error: v.optional(v.string()) }),
  ...DEBUG_EVENTS,
  ...INCIDENT_EVENTS,
  ...PROFILE_EVENTS,
  ...RANK_EVENTS,
] as const;

export const EventSchema = v.variant("type", EVENTS);

/** A later probe may add types within one format version. Readers pass over them. */
export const KNOWN_EVENT_TYPES: ReadonlySet<string> = new Set(
  EVENTS.map((schema) => schema.entries.type.literal),
);

export type RunEvent = v.InferOutput<typeof EventSchema>;
export type EventOf<Type extends RunEvent["type"]> = Extract<RunEvent, { type: Type }>;
export type LayerMeasures = v.InferOutput<typeof LayerMeasuresSchema>;
export type Frame = v.InferOutput<typeof FrameSchema>;
