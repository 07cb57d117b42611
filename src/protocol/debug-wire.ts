// The requests that look into a held step, or change it. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { Location } from "./event";
import type { Expression, Scalar, TensorNode } from "./expression";
import { FloatSchema } from "./json";
import { Count, NamedTensorSchema, TensorSummarySchema } from "./tensor-summary";

/** Only the editor makes syntax trees, so they need no schema of their own. */
const tree = <Node>() => v.custom<Node>((input) => typeof input === "object" && input !== null);

const LayerName = v.object({ model: v.string(), module: v.string() });
export type LayerName = v.InferOutput<typeof LayerName>;

/** A place in a step. Whatever is left out, the probe chooses. */
const AtSchema = v.object({
  /** Which of the step's model calls. */
  root: v.optional(Count),
  model: v.optional(v.string()),
  module: v.optional(v.string()),
  /** Which call of that layer in the model call, from 0. */
  nth: v.optional(Count),
  ...Location,
  /** Names mean only what they do on that line of the source. */
  inSource: v.optional(v.boolean()),
});
export type At = v.InferOutput<typeof AtSchema>;

export const BreakpointSchema = v.object({
  id: Count,
  /** "nonFinite", "silent", "skipped", "spike", "layer" or "line". */
  on: v.string(),
  layer: v.optional(v.string()),
  ...Location,
  condition: v.optional(tree<Scalar>()),
  /** Of `hits`, the number of times that the condition has held. */
  hitCondition: v.optional(tree<Scalar>()),
});
export type BreakpointSpec = v.InferOutput<typeof BreakpointSchema>;

export const BindingSchema = v.object({
  id: v.number(),
  verified: v.boolean(),
  message: v.optional(v.string()),
});
export type Binding = v.InferOutput<typeof BindingSchema>;

const Activations = v.object({
  inputs: v.array(NamedTensorSchema),
  outputs: v.array(NamedTensorSchema),
  outputGradient: v.optional(TensorSummarySchema),
});
export type Activations = v.InferOutput<typeof Activations>;

const CallSchema = v.object({
  ...LayerName.entries,
  nth: Count,
  /** Its index in the list, where calls are in the order they began. */
  parent: v.optional(Count),
  /** The line that called it. */
  ...Location,
  ...Activations.entries,
});
export type LayerCall = v.InferOutput<typeof CallSchema>;

const Dtype = v.picklist(["float32", "bfloat16"]);
export type WideDtype = v.InferOutput<typeof Dtype>;

/** Paths or globs. */
const Layers = v.array(v.string());
/** Functions of the script, innermost first. */
const ScriptFrames = v.array(v.object({ name: v.string(), ...Location }));
const Bytes = v.object({ bytes: Count });

export const QUERIES = {
  stop: {
    params: v.object({}),
    result: v.object({
      roots: Count,
      suspect: v.optional(Count),
      /** Of this connection's breakpoints. */
      hits: v.array(
        v.object({
          breakpoint: v.number(),
          message: v.optional(v.string()),
          at: v.optional(AtSchema),
        }),
      ),
      /** Going on would write non-finite gradients into the weights. */
      harmful: v.boolean(),
      /** Where the script calls the optimizer. */
      update: ScriptFrames,
      /** The GradScaler's `state_dict()`. */
      scaler: v.optional(v.record(v.string(), FloatSchema)),
    }),
  },
  calls: {
    params: v.object({ root: Count }),
    result: v.object({
      calls: v.array(CallSchema),
      script: ScriptFrames,
    }),
  },
  locals: {
    params: v.object({ at: AtSchema }),
    result: v.object({ of: v.optional(v.string()), tensors: v.array(NamedTensorSchema) }),
  },
  evaluate: {
    params: v.object({ expression: tree<Expression>(), at: AtSchema }),
    /** Empty if the value is not known on this step. */
    result: v.object({
      value: v.optional(v.union([v.boolean(), FloatSchema])),
      text: v.optional(v.string()),
      tensor: v.optional(TensorSummarySchema),
      first: v.optional(v.array(FloatSchema)),
      layer: v.optional(LayerName),
    }),
  },
  tensor: {
    params: v.object({ expression: tree<TensorNode>(), at: AtSchema, name: v.string() }),
    result: Bytes,
  },
  source: { params: v.object({ file: v.string() }), result: v.object({ text: v.string() }) },
  profileStop: { params: v.object({}), result: v.object({ step: Count }) },
  whatIf: {
    params: v.object({ dtype: Dtype, layers: v.optional(Layers) }),
    result: v.object({
      /** "precision", "data-or-maths", "not-reproducible", "undecided" or "sound". */
      verdict: v.string(),
      message: v.string(),
      /** Those whose promotion cures the step. */
      layers: v.array(LayerName),
      /** The same layers in a stack's other blocks, which a later batch may make fail too. */
      alike: v.optional(v.array(LayerName)),
      dtype: Dtype,
      replays: Count,
    }),
  },
  act: {
    params: v.variant("action", [
      v.object({ action: v.literal("skip") }),
      v.object({ action: v.literal("scale"), lossScale: v.number() }),
      v.object({ action: v.literal("promote"), layers: Layers, dtype: Dtype }),
      v.object({ action: v.literal("demote"), layers: Layers }),
      v.object({ action: v.literal("save"), path: v.optional(v.string()) }),
    ]),
    result: v.object({ message: v.string() }),
  },
  reproduction: { params: v.object({ at: AtSchema, withBatch: v.boolean() }), result: Bytes },
} as const;

/** The glob that matches this path and no other. */
export function exactGlob(path: string): string {
  return path.replace(/[*?[]/g, "[$&]");
}

export function globOf({ model, module }: LayerName): string {
  return exactGlob(`${model}:${module}`);
}
