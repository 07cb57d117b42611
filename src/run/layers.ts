import type { EventOf, LayerMeasures } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { NamedTensor } from "../protocol/tensor-summary";
import { type Health, isFaultStep, judge, type Promotion } from "./health";
import type { ProcessState } from "./process";

export interface Layer {
  model: string;
  /** The path from `named_modules()`; "" is the model itself. */
  module: string;
  /** What its parent calls it. */
  name: string;
  class: string;
  /** The values in its parameters and in those of every layer below it. */
  parameterCount: number;
  parent?: Layer;
  children: Layer[];
  measures?: LayerMeasures;
  /** The step of `measures`. */
  step?: number;
  health: Health;
}

/** The models of one process at one moment, with each layer's measures and health. */
export class LayerTree {
  readonly roots: Layer[] = [];
  private readonly models = new Map<string, Map<string, Layer>>();

  constructor(process: ProcessState) {
    for (const model of process.models.values()) {
      this.addModel(model, process.measures.get(model.model));
    }

    const findings = [...process.findings.values()].map(({ finding }) => finding);
    const named = new Map<Layer | undefined, Finding[]>();
    for (const finding of findings) {
      const others = finding.otherModules?.map((module) => ({ ...finding, module })) ?? [];
      for (const layer of new Set([finding, ...others].map((it) => this.named(it)))) {
        named.set(layer, [...(named.get(layer) ?? []), finding]);
      }
    }
    const promoted = new Map<Layer | undefined, EventOf<"action">>();
    for (const event of process.actions) {
      for (const layer of event.layers?.map((it) => this.named(it)) ?? []) {
        if (event.action === "promote") promoted.set(layer, event);
        if (event.action === "demote") promoted.delete(layer);
      }
    }
    const promotionOf = (layer: Layer): Promotion | undefined => {
      let wider: Layer | undefined = layer;
      while (wider && !promoted.has(wider)) wider = wider.parent;
      const { dtype, step = 0 } = (wider && promoted.get(wider)) ?? {};
      return dtype ? { dtype, step, isUnmeasured: (layer.step ?? -1) <= step } : undefined;
    };
    const settle = (layer: Layer): Health => {
      layer.health = judge({
        measures: layer.measures,
        findings: named.get(layer) ?? [],
        children: layer.children.map(settle),
        onFaultStep: layer.step !== undefined && isFaultStep(layer.step, findings),
        promotion: promotionOf(layer),
      });
      for (const child of layer.children) layer.parameterCount += child.parameterCount;
      return layer.health;
    };
    this.roots.forEach(settle);
  }

  /** Every layer, parents first. */
  all(): Layer[] {
    return [...this.models.values()].flatMap((layers) => [...layers.values()]);
  }

  /** The layer that a finding or a frame means. A parameter's name leads to its owner. */
  named({ model, module }: { model?: string; module?: string }): Layer | undefined {
    if (module === undefined) return undefined;
    const onlyModel = this.models.size === 1 ? this.roots[0]?.model : undefined;
    const layers = this.models.get(model ?? onlyModel ?? "");
    return layers?.get(module) ?? layers?.get(parentPath(module));
  }

  private addModel({ model, layers: listed }: EventOf<"model">, measured?: EventOf<"layers">) {
    const measures = new Map(measured?.layers.map((layer) => [layer.module, layer]));
    const layers = new Map<string, Layer>();
    for (const entry of listed) {
      if (layers.has(entry.module)) continue;
      const parent = nearestAncestor(layers, entry.module);
      const layer: Layer = {
        ...entry,
        model,
        name: entry.module.slice(parent?.module ? parent.module.length + 1 : 0) || model,
        parent,
        children: [],
        measures: measures.get(entry.module),
        step: measures.has(entry.module) ? measured?.step : undefined,
        health: { kind: "unmeasured" },
      };
      (parent?.children ?? this.roots).push(layer);
      layers.set(entry.module, layer);
    }
    this.models.set(model, layers);
  }
}

/** The layer's full path, or the model's name for the model itself. */
export function layerTitle({ model, module }: Pick<Layer, "model" | "module">): string {
  return module || model;
}

/** Everything that was measured in a layer, named as Check Layer names it. */
export function tensorsOf(measures: LayerMeasures): NamedTensor[] {
  const { inputs, outputs, outputGradient, parameters, buffers } = measures;
  return [
    ...inputs,
    ...outputs,
    ...(outputGradient ? [{ ...outputGradient, name: "output.grad" }] : []),
    ...parameters.flatMap(({ gradient, state, ...parameter }) => [
      parameter,
      ...(gradient ? [{ ...gradient, name: `${parameter.name}.grad` }] : []),
      ...state.map((moment) => ({ ...moment, name: `${parameter.name}.${moment.name}` })),
    ]),
    ...buffers,
  ];
}

function parentPath(path: string): string {
  return path.slice(0, Math.max(0, path.lastIndexOf(".")));
}

function nearestAncestor(layers: Map<string, Layer>, path: string): Layer | undefined {
  if (path === "") return undefined;
  return layers.get(parentPath(path)) ?? nearestAncestor(layers, parentPath(path));
}

/** Whether a layer breakpoint's glob means this layer: by its path, `Model:path` or its class. */
export function matchesGlob(layer: Layer, glob: string): boolean {
  // The syntax is that of Python's fnmatch, with which the probe matches.
  const source = glob.replace(/\[(!?)(\]?[^\]]*)\]|[^\w]/g, (piece, not, set?: string) => {
    if (set) return `[${not && "^"}${set.replace(/[\\[\]^]/g, "\\$&")}]`;
    return piece === "*" ? ".*" : piece === "?" ? "." : piece.replace(/[^\w]/g, "\\$&");
  });
  try {
    const pattern = new RegExp(`^${source}$`, "s");
    const names = [layerTitle(layer), `${layer.model}:${layer.module}`, layer.class];
    return names.some((name) => pattern.test(name));
  } catch {
    return false; // A backward range, such as [9-0], matches nothing.
  }
}
