import * as v from "valibot";
import { FloatSchema } from "./json";

export const Count = v.pipe(v.number(), v.integer(), v.minValue(0));

/** A tensor without its values. One that could not be measured has only a dtype and a shape. */
export const TensorSummarySchema = v.object({
  dtype: v.string(),
  shape: v.array(Count),
  /** Over the finite values; absent when there are none. */
  min: v.optional(FloatSchema),
  max: v.optional(FloatSchema),
  nan: v.optional(Count),
  inf: v.optional(Count),
});
export type TensorSummary = v.InferOutput<typeof TensorSummarySchema>;

export const NamedTensorSchema = v.object({ name: v.string(), ...TensorSummarySchema.entries });
export type NamedTensor = v.InferOutput<typeof NamedTensorSchema>;
