import { FLOAT16 } from "../../numeric/formats";
import { argument, type Call, mayPrecede, type Site, type Trace } from "../python/trace";
import { callOf, constantOf, type Value } from "../python/value";
import { dtypesOf } from "./dtypes";
import { layersTrainedBy, membersOf, wholeOf } from "./modules";
import type { Step } from "./training";
import { unwrap } from "./wrappers";

/** Methods of a model that leave the dtypes of its weights as they are. */
const HARMLESS_METHOD =
  /^((named_)?(parameters|modules|children|buffers)|(load_)?state_dict|to|cuda|cpu|half|train|eval|forward|generate|zero_grad|requires_grad_|save_pretrained|gradient_checkpointing_enable)$/;

/** The cast or constructor that left a weight that `step` trains in fp16. */
export function halfWeightCause(trace: Trace, { call, optimizer }: Step): Call | undefined {
  for (const layer of layersTrainedBy(optimizer)) {
    const weights = dtypesOf(trace).ofWeights(layer, call.site);
    if (weights?.format !== FLOAT16 || isFrozen(trace, layer, call.site)) continue;
    if (!mayBeRecast(trace, layer, weights.cause.site, call.site)) return weights.cause;
  }
  return undefined;
}

function holds(model: Value | undefined, layer: Value): boolean {
  return model !== undefined && membersOf(wholeOf(model)).includes(layer);
}

/** Freezing any part of a layer counts. Only thawing all of it undoes that. */
export function isFrozen(trace: Trace, layer: Value, at: Site): boolean {
  const calls = trace.named("requires_grad_").map((call) => {
    return { owner: call.receiver, value: argument(call, "requires_grad", 0), site: call.site };
  });
  const last = [...calls, ...trace.stores.filter(({ name }) => name === "requires_grad")]
    .filter(({ owner, site }) => mayPrecede(site, at) && holds(owner, layer))
    .sort((a, b) => a.site.order - b.site.order)
    .at(-1);
  if (last?.owner) {
    const thaws = !last.value || constantOf(last.value) === true;
    return !(thaws && membersOf(last.owner).includes(layer));
  }
  const made = callOf(layer);
  if (made?.path === "torch.nn.Parameter") {
    return constantOf(argument(made, "requires_grad", 1)) === false;
  }
  const isPretrained = made?.path === "torch.nn.Embedding.from_pretrained";
  return isPretrained && constantOf(argument(made, "freeze", 1)) !== false;
}

/** Whether something that cannot be followed, such as adding adapters, touches the layer. */
function mayBeRecast(trace: Trace, layer: Value, since: Site, at: Site): boolean {
  const isReplaced = trace.stores.some(
    ({ owner, name, site }) =>
      site.order > since.order &&
      mayPrecede(site, at) &&
      (name === "data" || unwrap(owner).kind !== "instance") &&
      holds(owner, layer),
  );
  return (
    isReplaced ||
    trace.between(since, at).some(({ followed, path, name, receiver, args, site }) => {
      if (followed || /^(torch\.(?!distributed)|(print|len|list|tuple|filter)$)/.test(path)) {
        return false;
      }
      if (receiver && !HARMLESS_METHOD.test(name) && holds(receiver, layer)) return true;
      const isCastOfPart = name === "to" && receiver && wholeOf(receiver) !== unwrap(receiver);
      if (isCastOfPart && holds(receiver, layer)) return true;
      // What gets the model inside the loop is logging or evaluating it, not setting it up.
      if (site.loops.some((loop) => at.loops.includes(loop))) return false;
      return args.some(({ value }) => membersOf(value).includes(layer));
    })
  );
}
