// The requests with which a trainer replays a step in fp8. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { FloatSchema } from "./json";
import { Count } from "./tensor-summary";

/** torchao's, fastest first. Under each, MoE experts run its one recipe for grouped products. */
export const FP8_RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"] as const;
export type Fp8Recipe = (typeof FP8_RECIPES)[number];

/** Against the same step with every layer in high precision. */
const EffectSchema = v.object({
  /** The relative L2 error of all of the model's gradients. */
  gradientError: FloatSchema,
  lossChange: FloatSchema,
});
export type Effect = v.InferOutput<typeof EffectSchema>;

const LayerName = { model: v.string(), module: v.string() };

const LayerEffectSchema = v.object({
  ...LayerName,
  ...EffectSchema.entries,
  /** By which a request names it. */
  index: Count,
  /** In its forward products. */
  multiplications: Count,
});
export type LayerEffect = v.InferOutput<typeof LayerEffectSchema>;

const Replayed = {
  step: Count,
  /** In high precision. */
  loss: FloatSchema,
  /** The replays needed more memory than training has. */
  exceededPeak: v.boolean(),
  /** For which training waited. */
  seconds: v.number(),
};

export const FP8_METHODS = {
  fp8Effects: {
    params: v.object({
      recipe: v.picklist(FP8_RECIPES),
      from: Count,
      only: v.optional(v.object(LayerName)),
    }),
    result: v.object({
      ...Replayed,
      layers: v.array(LayerEffectSchema),
      /** Where to go on from, if the step's time ran out. */
      next: v.optional(Count),
      all: v.optional(EffectSchema),
    }),
  },
  fp8Choice: {
    params: v.object({
      recipe: v.picklist(FP8_RECIPES),
      order: v.array(Count),
      errors: v.array(v.number()),
      budget: v.number(),
    }),
    result: v.object({
      ...Replayed,
      tried: v.array(v.object({ count: Count, ...EffectSchema.entries })),
    }),
  },
} as const;
