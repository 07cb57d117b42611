// A gradient clip: its limit, and which optimizer's gradients it touches.
import { argument, type Call } from "../python/trace";
import { callOf, lineageOf, type Value } from "../python/value";
import { layersOf, layersTrainedBy, ownersOf } from "./modules";
import { unwrap } from "./wrappers";

/** torch's functions, and FSDP's method. Neither knows of a loss scale. */
export function isTorchs({ path, receiver }: Call): boolean {
  return (
    path.startsWith("torch.nn.utils.") ||
    /^torch\..*\.FullyShardedDataParallel$/.test(callOf(receiver)?.path ?? "")
  );
}

export function limitOf(clip: Call): Value | undefined {
  return argument(clip, "max_norm", clip.receiver ? 0 : 1) ?? argument(clip, "clip_value");
}

/** False only if the optimizer and the clip are both known, and share no layer. */
export function mayCover(optimizer: Value | undefined, clip: Call): boolean {
  const trained = optimizer ? layersTrainedBy(optimizer) : [];
  const clipped = modelsClippedBy(clip).flatMap(layersOf);
  const isKnown = (layers: Value[]) =>
    layers.length > 0 && layers.every((layer) => callOf(layer)?.path.startsWith("torch.nn."));
  return !isKnown(trained) || !isKnown(clipped) || clipped.some((it) => trained.includes(it));
}

/** Whether the optimizer was given the very model that is clipped. */
export function trainsClipped(optimizer: Value, clip: Call): boolean {
  const clipped = modelsClippedBy(clip);
  return modelsGivenTo(optimizer).some((model) => clipped.includes(model));
}

/** Whether it was given only models that were built apart from the clipped ones. */
export function trainsOther(optimizer: Value, clip: Call): boolean {
  const trained = modelsGivenTo(optimizer);
  const clipped = modelsClippedBy(clip);
  const isBuiltWithout = (others: Value[]) => (model: Value) =>
    model.kind === "result" && !lineageOf(model).some((part) => others.includes(part));
  return (
    trained.length > 0 &&
    trained.every(isBuiltWithout(clipped)) &&
    clipped.every(isBuiltWithout(trained))
  );
}

function modelsClippedBy(clip: Call): Value[] {
  return clip.receiver ? [clip.receiver] : ownersOf(argument(clip, "parameters", 0)).map(unwrap);
}

function modelsGivenTo(optimizer: Value): Value[] {
  const made = callOf(unwrap(optimizer));
  return ownersOf(made && argument(made, "params", 0)).map(unwrap);
}
