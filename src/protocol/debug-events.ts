// The events that debugging adds to a run. docs/protocol.md gives their meaning.
import * as v from "valibot";
import { event } from "./event";
import { Count } from "./tensor-summary";

export const DEBUG_EVENTS = [
  event("action", {
    /** "skip", "scale", "promote", "demote", "save" or "export". A later probe may add more. */
    action: v.string(),
    /** The step that was held. */
    step: Count,
    /** One sentence, such as "Keeping blocks.1.mlp.down in float32." */
    message: v.string(),
    layers: v.optional(v.array(v.object({ model: v.string(), module: v.string() }))),
    dtype: v.optional(v.string()),
    lossScale: v.optional(v.number()),
    path: v.optional(v.string()),
  }),
  /** The user is ending the job from the editor, so what follows is no failure. */
  event("cancel", {}),
  event("sources", {
    /**
     * Adds to the earlier ones. The hash is of the file's bytes with CRLF read as LF. It is absent
     * if the file was written between the launch and the hashing.
     */
    files: v.array(v.object({ file: v.string(), sha256: v.optional(v.string()) })),
  }),
] as const;
