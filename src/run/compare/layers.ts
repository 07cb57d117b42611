// The first layer in which two runs differ, from the ranges of a step that both audited.
import type { EventOf, LayerMeasures } from "../../protocol/events";
import type { TensorSummary } from "../../protocol/tensor-summary";
import type { FullRecord } from "./full-record";

export interface LayerDifference {
  step: number;
  /**
   * The first thing in the step that differs. "input" is the model's own, "before" a layer's input,
   * "optimizer" its state before the step, and "state" a buffer.
   */
  in: "input" | "weights" | "optimizer" | "before" | "output" | "gradient" | "state";
  model: string;
  module: string;
  /** How many layers differ in the same way. */
  count: number;
  /** Its inputs are integers, such as token ids, whose range says little. */
  hasIndexInputs?: boolean;
  /** Of the model's input in A and in B, if its sizes differ. */
  shapes?: [number[], number[]];
}

export interface LayerPair {
  model: string;
  a: LayerMeasures;
  b: LayerMeasures;
}

export function sharedAudits(a: FullRecord, b: FullRecord): number[] {
  return [...a.audits.keys()].filter((step) => b.audits.has(step)).sort((x, y) => x - y);
}

/** Looks at or before `step` if the ranges differ there already, and else at the audit after it. */
export function firstLayerDifference(
  a: FullRecord,
  b: FullRecord,
  step: number,
): LayerDifference | undefined {
  const steps = sharedAudits(a, b);
  const at = (index: number) => {
    const audited = steps[index];
    return audited === undefined ? undefined : differenceOf(audited, layerPairs(a, b, audited));
  };
  // A difference lasts, so the search can end at the last audit that shows none.
  const latest = steps.findLastIndex((it) => it <= step);
  let found: LayerDifference | undefined;
  for (let index = latest; ; index--) {
    const earlier = at(index);
    if (!earlier) return found ?? at(latest + 1);
    found = earlier;
  }
}

/** Models pair by name, and a lone one with a lone one. */
export function layerPairs(
  a: FullRecord,
  b: FullRecord,
  stepA: number,
  stepB = stepA,
): LayerPair[] {
  const [ours, theirs] = [a.auditAt(stepA), b.auditAt(stepB)];
  const partnerOf = ({ model }: EventOf<"layers">) =>
    ours.length === 1 && theirs.length === 1 ? theirs[0] : theirs.find((it) => it.model === model);
  return ours.flatMap((event) => {
    const others = new Map(partnerOf(event)?.layers.map((layer) => [layer.module, layer]));
    return inOrderOfReturn(event.layers).flatMap((layer) => {
      const other = others.get(layer.module);
      return other ? { model: event.model, a: layer, b: other } : [];
    });
  });
}

/** Earlier probes did not record the order. There, a layer follows those that it holds. */
function inOrderOfReturn(layers: readonly LayerMeasures[]): LayerMeasures[] {
  const ordered: LayerMeasures[] = [];
  const open: LayerMeasures[] = [];
  const holds = ({ module }: LayerMeasures, inner: LayerMeasures) =>
    module === "" || inner.module.startsWith(`${module}.`);
  for (const layer of layers) {
    while (open.length > 0 && !holds(open.at(-1) as LayerMeasures, layer)) {
      ordered.push(open.pop() as LayerMeasures);
    }
    open.push(layer);
  }
  const last = Number.MAX_SAFE_INTEGER;
  return [...ordered, ...open.reverse()].sort((x, y) => (x.order ?? last) - (y.order ?? last));
}

function differenceOf(step: number, pairs: LayerPair[]): LayerDifference | undefined {
  const differing = (tensorsOf: (layer: LayerMeasures) => (TensorSummary | undefined)[]) =>
    pairs.filter(({ a, b }) => {
      const others = tensorsOf(b);
      return tensorsOf(a).some((tensor, index) => differ(tensor, others[index]));
    });
  const found = (kind: LayerDifference["in"], among: LayerPair[], pair = among[0]) =>
    pair && { step, in: kind, model: pair.model, module: pair.a.module, count: among.length };

  const inputs = differing((it) => it.inputs);
  // A later model's input may be an earlier one's output.
  const batch = inputs.filter(({ model, a }) => a.module === "" && model === pairs[0]?.model);
  const input = found("input", batch);
  if (input) return { ...input, shapes: otherShapes(batch[0] as LayerPair) };
  const weights = differing((it) => it.parameters);
  // An earlier update then differed, and may have moved weights without changing their ranges.
  const moments = differing((it) => it.parameters.flatMap((own) => own.state));
  const isWider = moments.some((it) => !weights.includes(it));
  const stored = isWider ? found("optimizer", moments) : found("weights", weights);
  if (stored) return stored;

  const outputs = differing((it) => it.outputs);
  const forward = pairs.filter((it) => outputs.includes(it) || inputs.includes(it));
  const hasOrder = forward.every(({ a }) => a.order !== undefined);
  const first = (hasOrder ? undefined : outputs.find((it) => !inputs.includes(it))) ?? forward[0];
  if (first) {
    const hasIndexInputs = first.a.inputs.some(({ dtype }) => /^u?int/.test(dtype));
    const kind = inputs.includes(first) ? "before" : "output";
    return { ...(found(kind, forward, first) as LayerDifference), hasIndexInputs };
  }
  const gradients = differing((it) => it.parameters.map(({ gradient }) => gradient));
  const buffers = differing((it) => it.buffers);
  return found("gradient", gradients, gradients.at(-1)) ?? found("state", buffers);
}

function otherShapes({ a, b }: LayerPair): LayerDifference["shapes"] {
  for (const [index, ours] of a.inputs.entries()) {
    const theirs = b.inputs[index];
    if (theirs && sizeOf(ours) !== sizeOf(theirs)) return [ours.shape, theirs.shape];
  }
  return undefined;
}

const sizeOf = ({ shape }: TensorSummary) => shape.reduce((size, it) => size * it, 1);

/** By what both have measured. The same values in another dtype or layout are no difference. */
function differ(a: TensorSummary | undefined, b: TensorSummary | undefined): boolean {
  if (!a || !b) return false;
  return (
    sizeOf(a) !== sizeOf(b) ||
    (["min", "max", "nan", "inf"] as const).some(
      (key) => a[key] !== undefined && b[key] !== undefined && a[key] !== b[key],
    )
  );
}
