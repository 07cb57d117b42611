// JSON-RPC 2.0 between an editor and one probe. docs/protocol.md gives the meaning.
import * as v from "valibot";
import { BindingSchema, BreakpointSchema, QUERIES } from "./debug-wire";
import { FP8_METHODS } from "./fp8-wire";
import { Count } from "./tensor-summary";

export const PROTOCOL_VERSION = 1;
export const ENDPOINT_SUFFIX = ".endpoint.json";

/** Where a live process listens. Its file is the only place that holds the token. */
export const EndpointSchema = v.object({
  protocol: Count,
  url: v.string(),
  token: v.string(),
  process: v.string(),
  rank: Count,
  host: v.string(),
  pid: Count,
});
export type Endpoint = v.InferOutput<typeof EndpointSchema>;

const Nothing = v.object({});

export const METHODS = {
  hello: {
    params: v.object({ protocol: Count }),
    result: v.object({ protocol: Count, process: v.string() }),
  },
  subscribe: {
    params: v.object({ from: Count }),
    result: v.object({ next: Count }),
  },
  setBreakpoints: {
    params: v.object({
      breakpoints: v.array(BreakpointSchema),
      /** Names the editor, so that its hit counts outlast a connection. */
      session: v.optional(v.string()),
      /** How long a stop waits for this editor, should its connection break. */
      graceSeconds: v.optional(v.number()),
    }),
    result: Nothing,
  },
  ready: { params: Nothing, result: Nothing },
  pause: { params: Nothing, result: Nothing },
  continue: { params: Nothing, result: Nothing },
  step: { params: Nothing, result: Nothing },
  leave: { params: Nothing, result: Nothing },
  cancel: { params: v.object({ interrupt: v.boolean() }), result: Nothing },
  profile: { params: Nothing, result: Nothing },
  cancelProfile: { params: Nothing, result: Nothing },
  ...QUERIES,
  ...FP8_METHODS,
  tensors: {
    params: v.object({
      model: v.string(),
      module: v.string(),
      operandsOnly: v.optional(v.boolean()),
    }),
    result: v.object({ bytes: Count }),
  },
  state: { params: Nothing, result: v.object({ bytes: Count, step: Count }) },
  stateBytes: {
    params: v.object({ tensor: v.string(), offset: Count, length: Count }),
    result: v.object({ bytes: Count, step: Count }),
  },
} as const;

/** The JSON in the binary frames that answer `state`. */
export const StateListingSchema = v.object({
  tensors: v.array(
    v.object({
      name: v.string(),
      dtype: v.string(),
      shape: v.array(Count),
      absent: v.optional(v.string()),
      where: v.optional(v.string()),
      offloadDtype: v.optional(v.string()),
      /** Equal for the names of one tensor, as with tied weights. */
      storage: v.optional(v.string()),
    }),
  ),
});

export type Method = keyof typeof METHODS;
export type Params<M extends Method> = v.InferOutput<(typeof METHODS)[M]["params"]>;
export type Result<M extends Method> = v.InferOutput<(typeof METHODS)[M]["result"]>;

/** A binary frame starts with the id of the request it answers, as a little-endian uint32. */
export const BINARY_HEADER_BYTES = 4;

export const ProbeMessageSchema = v.union([
  v.object({
    method: v.literal("events"),
    params: v.object({ events: v.array(v.unknown()) }),
  }),
  v.object({
    method: v.literal("bound"),
    params: v.object({ breakpoints: v.array(BindingSchema) }),
  }),
  v.object({ method: v.literal("progress"), params: v.object({ done: v.number() }) }),
  v.object({
    id: v.nullable(Count),
    error: v.object({
      code: v.number(),
      message: v.string(),
      data: v.optional(v.object({ code: v.string() })),
    }),
  }),
  v.object({ id: Count, result: v.looseObject({}) }),
]);
