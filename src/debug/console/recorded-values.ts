// What can be evaluated without a trainer: names, and the statistics that a record holds.
import { evaluateScalar } from "../../expression/evaluate";
import { Failure } from "../../failure";
import type { Expression, TensorNode } from "../../protocol/expression";
import type { TensorSummary } from "../../protocol/tensor-summary";
import type { Result } from "../../protocol/wire";
import { type Layer, layerTitle } from "../../run/layers";
import type { Stop, StopFrame } from "../stop/stop";
import { tensorsIn, variablesAt } from "../stop/variables";

const RECORDED: Record<string, (summary: TensorSummary) => number | undefined> = {
  min: ({ min }) => min,
  max: ({ max }) => max,
  absmax: ({ min, max }) =>
    min === undefined || max === undefined ? undefined : Math.max(-min, max),
  nan: ({ nan }) => nan,
  inf: ({ inf }) => inf,
};

export function evaluateRecorded(
  node: Expression,
  stop: Stop,
  frame: StopFrame,
  isHover: boolean,
): Result<"evaluate"> {
  if (node.type === "tensor") {
    if (isHover && node.path[0] !== "self") throw notRecorded();
    return lookUp(node, stop, frame);
  }
  const layer = stop.layers.named(frame);
  const variables = { ...variablesAt(stop), layer: layer && layerTitle(layer) };
  const value = evaluateScalar(node, variables, ({ name, of }) => {
    const read = RECORDED[name];
    if (!read) throw notRecorded();
    const { tensor } = lookUp(of, stop, frame);
    return tensor && read(tensor);
  });
  return typeof value === "string" ? { text: value } : { value };
}

/** The layers in which a path may start, innermost first. */
export function layersAround(stop: Stop, frame: StopFrame): Layer[] {
  const around: Layer[] = [];
  for (let layer = stop.layers.named(frame); layer; layer = layer.parent) around.push(layer);
  return [...new Set([...around, ...stop.layers.roots])];
}

/** The layer that the start of a path names, and the rest of the path. */
export function follow(
  path: readonly string[],
  stop: Stop,
  frame: StopFrame,
): { layer: Layer; rest: string[] } | undefined {
  const around = layersAround(stop, frame);
  const [first, ...after] = path;
  const isChild = ({ name }: Layer, word = first) => name === word;
  let rest = [...path];
  let layer = around.find(({ children }) => children.some((child) => isChild(child)));
  if (!layer && (first === "model" || around.some((it) => !it.parent && isChild(it)))) {
    [layer, rest] = [around.find((it) => !it.parent && (first === "model" || isChild(it))), after];
  } else if (first === "self") {
    const holds = ({ children }: Layer) => children.some((child) => isChild(child, after[0] ?? ""));
    // One of torch's own layers has no line of its own, so `self` is then its caller.
    [layer, rest] = [around.slice(0, 2).find(holds) ?? around[0], after];
  }
  layer ??= around[0];
  for (let child = layer; child; child = child.children.find(({ name }) => name === rest[0])) {
    if (child !== layer) rest.shift();
    layer = child;
  }
  return layer && { layer, rest };
}

function lookUp({ path, slices }: TensorNode, stop: Stop, frame: StopFrame): Result<"evaluate"> {
  if (slices.length > 0) throw notRecorded();
  const found = follow(path, stop, frame);
  if (found?.rest.length === 0) return { layer: found.layer };
  const name = found?.rest.join(".").replace(/^grad$/, "output.grad");
  const tensor = found && tensorsIn(found.layer).find((it) => it.name === name);
  if (tensor) return { tensor };
  throw new Failure("unknown-tensor", `The record has no ${path.join(".")} on this step.`);
}

function notRecorded(): Failure {
  const known = Object.keys(RECORDED).join(", ");
  return new Failure(
    "read-only",
    `A record has no values, only each tensor's ${known}. The rest needs a running trainer.`,
  );
}
