// What the Variables view shows for one frame of a stop.
import type { EventOf, Frame } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { formatNumber, formatShape } from "../protocol/format";
import type { NamedTensor } from "../protocol/tensor-summary";
import {
  describeDtypes,
  describeHeadroom,
  describeHealth,
  describeTensor,
  joinParts,
} from "../run/describe";
import { type Layer, LayerTree, layerTitle, tensorsOf } from "../run/layers";
import type { ProcessState } from "../run/process";

export interface Variable {
  name: string;
  value: string;
  /** Called only when the user opens it, since a model may have thousands of layers. */
  children?: () => Variable[];
}

export interface Scope {
  name: string;
  variables: () => Variable[];
}

export function scopesOf(process: ProcessState, frame: Frame, isInnermost: boolean): Scope[] {
  const tree = new LayerTree(process);
  const layer = tree.named(frame);
  const finding = isInnermost ? process.stopFinding : undefined;
  const step = process.stop?.step;

  const scopes: Scope[] = [];
  if (layer) {
    const stale = layer.step !== undefined && layer.step !== step ? ` (step ${layer.step})` : "";
    const name = `Layer ${layerTitle(layer)}${stale}`;
    scopes.push({ name, variables: () => layerContents(layer) });
  } else {
    scopes.push({ name: "Models", variables: () => tree.roots.map(layerVariable) });
  }
  if (finding) scopes.push({ name: "Failing operation", variables: () => evidence(finding) });
  scopes.push({ name: "Step", variables: () => stepContents(process) });
  return scopes;
}

function evidence({ op, phase, evidence: tensors }: Finding): Variable[] {
  return [...plain({ op, phase }), ...tensors.map(tensor)];
}

function layerVariable(layer: Layer): Variable {
  const { name, measures, health } = layer;
  return {
    name,
    value: joinParts([layer.class, measures && describeDtypes(measures), describeHealth(health)]),
    children: () => layerContents(layer),
  };
}

function layerContents({ measures, children }: Layer): Variable[] {
  const contents = [
    ...plain({ "compute dtype": measures?.compute }),
    ...(measures ? tensorsOf(measures).map(tensor) : []),
    ...children.map(layerVariable),
  ];
  return contents.length > 0 ? contents : plain({ values: "not measured" });
}

function tensor(summary: NamedTensor): Variable {
  const { name, dtype, shape, min, max, nan, inf } = summary;
  const headroom = describeHeadroom(summary);
  return {
    name,
    value: describeTensor(summary),
    children: () => plain({ dtype, shape: formatShape(shape), min, max, nan, inf, headroom }),
  };
}

function stepContents({ stop, metrics }: ProcessState): Variable[] {
  const steps = [...metrics.optimizers.values()]
    .map(({ latest }) => latest)
    .filter(({ step }) => step === stop?.step);
  const grouped = (event: EventOf<"step">): Variable => ({
    name: `optimizer ${event.optimizer}`,
    value: "",
    children: () => vitals(event),
  });
  return [
    ...plain({ step: stop?.step }),
    ...(steps.length > 1 ? steps.map(grouped) : steps.flatMap(vitals)),
  ];
}

function vitals(event: EventOf<"step">): Variable[] {
  const { loss, gradNorm, unclippedGradNorm, lossScale, skipped } = event;
  const brief = (value?: number) => (value === undefined ? undefined : formatNumber(value));
  return plain({
    loss: brief(loss),
    "gradient norm": brief(gradNorm),
    "before clipping": brief(unclippedGradNorm),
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
