// What the Variables view shows for one frame of a stop.
import type { Variables } from "../../expression/evaluate";
import type { Activations, At, LayerName } from "../../protocol/debug-wire";
import type { EventOf } from "../../protocol/events";
import type { TensorNode } from "../../protocol/expression";
import type { Finding } from "../../protocol/finding";
import { formatNumber, formatShape } from "../../protocol/format";
import type { NamedTensor } from "../../protocol/tensor-summary";
import {
  describeDtypes,
  describeHeadroom,
  describeHealth,
  describeTensor,
  joinParts,
} from "../../run/describe";
import { fateOf } from "../../run/incidents/fate";
import { type Layer, layerTitle, tensorsOf } from "../../run/layers";
import type { ProcessState } from "../../run/process";
import type { Stop, StopFrame } from "./stop";

/** What a variable stands for, so that a view can be opened on it. */
export interface Subject {
  /** The id of the process. */
  process: string;
  title: string;
  layer?: LayerName;
  tensor?: { expression: TensorNode; at: At };
}

export interface Variable {
  name: string;
  value: string;
  /** The expression that means it, for Add to Watch. */
  evaluateName?: string;
  subject?: Subject;
  /** Called only when the user opens it, since a model may have thousands of layers. */
  children?: () => Variable[] | Promise<Variable[]>;
}

export interface Scope {
  name: string;
  /** It costs a replay. */
  isExpensive?: boolean;
  variables: () => Variable[] | Promise<Variable[]>;
}

export function scopesOf(stop: Stop, frame: StopFrame, isInnermost: boolean): Scope[] {
  const layer = stop.layers.named(frame);
  const finding = isInnermost && stop.cause.reason === "exception" ? stop.finding : undefined;

  const scopes: Scope[] = [];
  if (layer) {
    const isStale = layer.step !== undefined && layer.step !== stop.event.step;
    const name = `Layer ${layerTitle(layer)}${isStale ? ` (step ${layer.step})` : ""}`;
    scopes.push({ name, variables: () => layerContents(stop, layer, frame.at, frame.activations) });
  } else {
    const variables = () => stop.layers.roots.map((it) => layerVariable(stop, it, frame.at));
    scopes.push({ name: "Models", variables });
  }
  if (finding) scopes.push({ name: "Failing operation", variables: () => evidence(finding) });
  if (layer && stop.isLive) {
    const variables = () => locals(stop, frame.at);
    scopes.push({ name: "Locals, as forward returned", isExpensive: true, variables });
  }
  scopes.push({ name: "Step", variables: () => stepContents(stop) });
  return scopes;
}

function evidence({ op, phase, evidence: tensors }: Finding): Variable[] {
  return [...plain({ op, phase }), ...tensors.map((it) => tensorVariable(it))];
}

async function locals(stop: Stop, at: At): Promise<Variable[]> {
  const { tensors } = await stop.client.request("locals", { at });
  if (tensors.length === 0) return plain({ tensors: "none on this line" });
  return tensors.map((summary) => {
    const source = liveTensor(stop, summary.name, [summary.name], { ...at, inSource: true });
    return { ...tensorVariable(summary, source), evaluateName: summary.name };
  });
}

export function layerVariable(stop: Stop, layer: Layer, around: At): Variable {
  const { name, model, module, measures, health } = layer;
  return {
    name,
    value: joinParts([layer.class, measures && describeDtypes(measures), describeHealth(health)]),
    evaluateName: fullPath(layer, []),
    subject: stop.isLive
      ? { process: stop.process.id, title: layerTitle(layer), layer: { model, module } }
      : undefined,
    children: () => layerContents(stop, layer, { root: around.root, model, module }),
  };
}

/** Everything that is known of a layer's tensors; with `call`, the activations are that call's. */
export function tensorsIn({ measures }: Layer, call?: Activations): NamedTensor[] {
  const { inputs = [], outputs = [], outputGradient } = call ?? measures ?? {};
  const stored = measures ?? { module: "", parameters: [], buffers: [] };
  return tensorsOf({ ...stored, inputs, outputs, outputGradient });
}

function layerContents(stop: Stop, layer: Layer, at: At, call?: Activations): Variable[] {
  const { model, module, measures, children } = layer;
  const tensor = (summary: NamedTensor): Variable => {
    const path = summary.name.split(".");
    const title = `${layerTitle(layer)}.${summary.name}`;
    const source = liveTensor(stop, title, path, { ...at, model, module });
    const subject = source && { ...source.subject, layer: { model, module } };
    return { ...tensorVariable(summary, source), subject, evaluateName: fullPath(layer, path) };
  };
  const contents = [
    ...plain({ "compute dtype": measures?.compute }),
    ...tensorsIn(layer, call).map(tensor),
    ...children.map((child) => layerVariable(stop, child, at)),
  ];
  return contents.length > 0 ? contents : plain({ values: "not measured" });
}

function fullPath({ module }: Layer, rest: string[]): string {
  const parts = [...(module ? module.split(".") : []), ...rest];
  const written = parts.map((part) =>
    /^[\p{L}\p{N}_]+$/u.test(part) ? `.${part}` : `["${part}"]`,
  );
  return `model${written.join("")}`;
}

interface TensorSource {
  subject: Subject;
  firstValues(): Promise<number[]>;
}

function liveTensor(stop: Stop, title: string, path: string[], at: At): TensorSource | undefined {
  if (!stop.isLive) return undefined;
  const tensor = { expression: { type: "tensor" as const, path, slices: [] }, at };
  return {
    subject: { process: stop.process.id, title, tensor },
    firstValues: async () => (await stop.client.request("evaluate", tensor)).first ?? [],
  };
}

export function tensorVariable(summary: NamedTensor, source?: TensorSource): Variable {
  const { name, dtype, shape, min, max, nan, inf } = summary;
  const headroom = describeHeadroom(summary);
  const values = (from: TensorSource): Variable => ({
    name: "first values",
    value: "",
    children: async () =>
      (await from.firstValues()).map((value, flat) => ({
        name: formatShape(indexOf(flat, shape)),
        value: formatValue(value),
      })),
  });
  return {
    name,
    value: describeTensor(summary),
    subject: source?.subject,
    children: () => [
      ...plain({ dtype, shape: formatShape(shape), min, max, nan, inf, headroom }),
      ...(source ? [values(source)] : []),
    ],
  };
}

/** Nine digits tell any two float32 values apart. */
export function formatValue(value: number): string {
  if (Number.isInteger(value)) return String(value);
  return Number.isFinite(value) ? String(Number(value.toPrecision(9))) : formatNumber(value);
}

function indexOf(flat: number, shape: readonly number[]): number[] {
  const strides = shape.map((_, axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1));
  return shape.map((size, axis) => Math.floor(flat / (strides[axis] ?? 1)) % size);
}

/** The step's events, one for each optimizer. */
function vitalsOf({ event, process }: Stop): EventOf<"step">[] {
  const latest = [...process.metrics.optimizers.values()].map((it) => it.latest);
  return latest.filter(({ step }) => step === event.step);
}

/** The values of an expression's variables, as they were recorded. */
export function variablesAt(stop: Stop): Variables {
  const { process, event, finding } = stop;
  if (event.reason === "failure") return variablesOfFailed(process);
  return { ...variablesOf(process, event.step, vitalsOf(stop)[0]), kind: finding?.kind };
}

/** It never finished the step that it failed in, so the numbers are the last that it recorded. */
export function variablesOfFailed(process: ProcessState): Variables {
  const last = process.metrics.optimizers.get(0)?.latest;
  return { ...variablesOf(process, process.nextStep, last), kind: fateOf(process, true)?.kind };
}

function variablesOf(
  { rank }: ProcessState,
  step: number,
  vitals: EventOf<"step"> | undefined,
): Variables {
  const { loss, gradNorm: grad_norm, lossScale: loss_scale } = vitals ?? {};
  return { step, rank, loss, grad_norm, loss_scale, skipped: vitals && Boolean(vitals.skipped) };
}

function stepContents(stop: Stop): Variable[] {
  const steps = vitalsOf(stop);
  const grouped = (event: EventOf<"step">): Variable => ({
    name: `optimizer ${event.optimizer}`,
    value: "",
    children: () => vitals(event),
  });
  return [
    ...plain({ step: stop.event.step }),
    ...(steps.length > 1 ? steps.map(grouped) : steps.flatMap(vitals)),
    ...scaler(stop),
  ];
}

function scaler({ scaler: state }: Stop): Variable[] {
  if (!state) return [];
  const value = `scale ${state.scale}`;
  return [{ name: "scaler", value, children: () => plain(state) }];
}

function vitals(event: EventOf<"step">): Variable[] {
  const { loss, gradNorm, unclippedGradNorm, lossScale, skipped } = event;
  const brief = (value?: number) => (value === undefined ? undefined : formatNumber(value));
  return plain({
    loss: brief(loss),
    "gradient norm": brief(gradNorm),
    [event.leftOutGradNorm === undefined ? "before clipping" : "clipped part, before clipping"]:
      brief(unclippedGradNorm),
    "loss scale": lossScale,
    skipped,
  });
}

/** Numbers in full, and nothing for what was not measured. */
function plain(fields: Record<string, string | number | boolean | undefined>): Variable[] {
  return Object.entries(fields).flatMap(([name, value]) =>
    value === undefined ? [] : { name, value: String(value) },
  );
}
