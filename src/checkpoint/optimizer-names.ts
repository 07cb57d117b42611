// torch numbers an optimizer's state. These say whose it is, and only where that is certain.
import { elementCount } from "../numeric/tensor";
import type { StoredTensor } from "./checkpoint";
import { roleOf } from "./roles";
import { entriesOf, itemsOf, type Pickled } from "./torch/pickled";

/** The part of `optimizer.state.187.exp_avg` that one parameter's tensors share. */
const SLOT = /^((?:.*?\.)?state\.(\d+))\.[^.]+$/;

/** By `param_names`, which an optimizer made from `named_parameters()` saves since torch 2.6. */
export function nameBySavedNames(stateDict: Pickled, tensors: StoredTensor[], from: number): void {
  const groups = entriesOf(stateDict)?.get("param_groups");
  if (!Array.isArray(groups)) return;
  const names = new Map<string, string>();
  for (const group of groups) {
    const [numbers, saved] = ["params", "param_names"].map((key) =>
      itemsOf(entriesOf(group)?.get(key)),
    );
    if (!numbers || saved?.length !== numbers.length) continue;
    saved.forEach((name, at) => {
      if (typeof name === "string") names.set(String(numbers[at]), name);
    });
  }
  for (const tensor of names.size > 0 ? tensors.slice(from) : []) {
    const name = names.get(SLOT.exec(tensor.name)?.[2] ?? "");
    if (name) tensor.parameter ??= name;
  }
}

/**
 * By a shape that one weight and one slot have. Order proves nothing: safetensors sorts its
 * tensors, and parameter groups reorder the optimizer's.
 */
export function nameByShape(tensors: StoredTensor[]): void {
  const slots = new Map<string, StoredTensor[]>();
  for (const tensor of tensors) addTo(slots, SLOT.exec(tensor.name)?.[1], tensor);
  if (slots.size === 0) return;

  const weights = new Map<string, StoredTensor[]>();
  for (const it of tensors) {
    if (it.dtype.kind === "float" && roleOf(it) === "weight") addTo(weights, it.shape.join(), it);
  }
  const byShape = new Map<string, StoredTensor[][]>();
  for (const slot of slots.values()) {
    const shapes = new Set(slot.filter(isMoment).map(({ shape }) => shape.join()));
    // Factored or quantized moments are not in their parameter's shape.
    if (shapes.size > 1) return;
    addTo(byShape, [...shapes][0], slot);
  }
  // With state for a parameter that is not here, a shape's only weight may be a frozen one.
  if ([...byShape].some(([shape, { length }]) => length > (weights.get(shape)?.length ?? 0)))
    return;
  for (const [shape, [slot = []]] of byShape) {
    const [weight, another] = weights.get(shape) ?? [];
    if (weight && !another) for (const tensor of slot) tensor.parameter ??= weight.name;
  }
}

/** And not a count of steps. */
const isMoment = ({ shape }: StoredTensor) => elementCount(shape) > 1;

function addTo<Item>(groups: Map<string, Item[]>, key: string | undefined, item: Item): void {
  if (key !== undefined && !groups.get(key)?.push(item)) groups.set(key, [item]);
}
