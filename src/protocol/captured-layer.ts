// The `layer` entry in the metadata of a live layer's tensors.
import * as v from "valibot";
import { Failure } from "../failure";
import { FloatSchema } from "./json";
import { Count } from "./tensor-summary";

/** One linear map of the layer. Its three products are Y = X·Wᵀ, dX = G·W and dW = Gᵀ·X. */
const LinearMapSchema = v.object({
  /** The parameter that holds W. */
  name: v.string(),
  /** Names of tensors in the same file. Without backward there is no gradient. */
  input: v.string(),
  weight: v.string(),
  gradient: v.optional(v.string()),
  /** W is stored as [inputs, outputs], as in transformers' Conv1D and in grouped products. */
  transposed: v.boolean(),
  /** Of the whole map, whatever was sampled. */
  tokens: Count,
  inputs: Count,
  outputs: Count,
  /** For a grouped product: the tokens of each expert, and where each one's sent rows end. */
  experts: v.optional(v.object({ tokens: v.array(Count), offsets: v.array(Count) })),
  /** Of the whole tensors, where they were sampled. */
  amax: v.optional(
    v.object({ input: FloatSchema, weight: FloatSchema, gradient: v.optional(FloatSchema) }),
  ),
  /** A sentence on what was sampled. */
  sampling: v.optional(v.string()),
});

const CapturedLayerSchema = v.object({
  module: v.string(),
  class: v.string(),
  /** Whether it is an nn.Linear, which is all that torchao converts. */
  isLinear: v.boolean(),
  /** The low-precision recipe that it already runs. */
  recipe: v.optional(v.string()),
  /** The dtype to which autocast brings its input. */
  autocast: v.optional(v.string()),
  maps: v.array(LinearMapSchema),
  /** Earlier audited steps, oldest first. `amax` is by tensor name. */
  history: v.array(
    v.object({
      step: Count,
      amax: v.record(v.string(), FloatSchema),
      tokensPerExpert: v.optional(v.array(Count)),
    }),
  ),
});

export type LinearMap = v.InferOutput<typeof LinearMapSchema>;
export type CapturedLayer = v.InferOutput<typeof CapturedLayerSchema>;

/** Operands that are sent for the products alone. */
export const isOperandOnly = (tensor: string) =>
  /^product\.\d+\.(input|weight|gradient)$/.test(tensor);

export function capturedLayer(metadata: Map<string, string>): CapturedLayer | undefined {
  const json = metadata.get("layer");
  if (json === undefined) return undefined;
  try {
    return v.parse(CapturedLayerSchema, JSON.parse(json));
  } catch (cause) {
    throw new Failure(
      "bad-capture",
      "The trainer described this layer in a way that Ulpscope cannot read. Use the same version of Ulpscope on both sides.",
      { cause },
    );
  }
}

export function amaxHistory({ history }: CapturedLayer, tensor: string): number[] | undefined {
  const known = history.flatMap(({ amax }) =>
    Object.hasOwn(amax, tensor) ? [amax[tensor] as number] : [],
  );
  return known.length > 0 ? known : undefined;
}
