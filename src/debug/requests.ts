// The requests that Ulpscope adds to the protocol, with their arguments. They are a client's input.
import * as v from "valibot";
import { Failure } from "../failure";
import { QUERIES } from "../protocol/debug-wire";

const Place = {
  threadId: v.optional(v.number()),
  frameId: v.optional(v.number()),
  /** From `heldStop`. Once that stop is over, the request is refused. `act` takes it too. */
  stop: v.optional(v.string()),
};

const CUSTOM = {
  whatIf: v.object({ ...Place, ...v.partial(QUERIES.whatIf.params).entries }),
  act: QUERIES.act.params,
  exportReproduction: v.object({
    ...Place,
    folder: v.optional(v.string()),
    withBatch: v.optional(v.boolean()),
  }),
  nextStep: v.object(Place),
  heldStop: v.object(Place),
  /** Ends the stop, past any breakpoints that are left in its step. */
  resume: v.object(Place),
  /** What a variable stands for. */
  subject: v.object({ variablesReference: v.number() }),
};

export type CustomRequest = keyof typeof CUSTOM;
export type ArgumentsOf<Name extends CustomRequest> = v.InferOutput<(typeof CUSTOM)[Name]>;

export function argumentsOf<Name extends CustomRequest>(
  name: Name,
  given: unknown,
): ArgumentsOf<Name> {
  const parsed = v.safeParse(CUSTOM[name], given ?? {});
  if (parsed.success) return parsed.output;
  const [issue] = parsed.issues;
  throw new Failure("bad-request", `${name}: ${v.getDotPath(issue) ?? ""} ${issue.message}.`);
}
