// What is inside each kind of pickled value. Every part of a value is in one of the three groups,
// so a walk of them all misses no tensor.
import { isParameterName } from "../roles";
import { attributesOf, dig, entriesOf, Global, Instance, itemsOf, type Pickled } from "./pickled";
import { unwrapped } from "./tensors";

export type Member = [key: Pickled, value: Pickled];

export interface Members {
  /** Tensors here are listed, and plain values are metadata. */
  named: Member[];
  /** Tensors here are listed. Plain values say little, as in the arguments of a constructor. */
  unnamed?: Member[];
  /** What `state_dict` would leave out. It is audited, but not listed. */
  unlisted?: Member[];
}

/** A tensor subclass with no storage, such as a DTensor. Its real tensors are attributes. */
export const WRAPPER = "_rebuild_wrapper_subclass";
const MODULE_GROUPS: Pickled[] = ["_parameters", "_buffers", "_modules"];
/** Where quantized modules keep their weights, which `state_dict` does give. */
const PACKED: Pickled[] = ["_packed_params", "_packed_weight", "param"];

export function membersOf(value: Pickled): Members | undefined {
  if (Array.isArray(value)) {
    const members: Member[] = [...value.entries()];
    // The words of NumPy's random generator are no tensor to a reader.
    const unlisted = value[0] === "MT19937" ? members.splice(1, 1) : [];
    return { named: members, unlisted };
  }
  const entries = entriesOf(value);
  if (entries) {
    const keys = [...entries.keys()].flatMap((key, place): Member[] =>
      key !== null && typeof key === "object" ? [[`key ${place}`, key]] : [],
    );
    return { named: [...entries], unlisted: [...keys, ...builtFrom(value)] };
  }
  if (!(value instanceof Instance)) return undefined;

  const inner = unwrapped(value);
  if (inner?.kind === WRAPPER) return { named: stateOf(inner) };
  if (isModule(value)) return moduleMembers(value);
  if (value.items) return { named: [...value.items.entries()], unlisted: builtFrom(value) };
  const args: Member[] = [...value.args.entries()];
  if (value.callee instanceof Global && value.callee.module.startsWith("numpy.random")) {
    return { named: [], unlisted: builtFrom(value) };
  }
  // A method that builds the value is bound to an object, which may hold tensors too.
  const unlisted: Member[] = value.callee instanceof Instance ? [["__call__", value.callee]] : [];
  if (attributesOf(value)) return { named: stateOf(value), unnamed: args, unlisted };
  return value.isNew
    ? { named: args, unnamed: stateOf(value), unlisted }
    : { named: [], unnamed: [...args, ...stateOf(value)], unlisted };
}

/** Whether it is an object of a class that says nothing about what its attributes are for. */
export function isOtherObject(value: Pickled): boolean {
  if (!(value instanceof Instance) || value.state === undefined) return false;
  const isScripted = value.callee instanceof Global && value.callee.module.startsWith("__torch__");
  return !(isScripted || value.items || entriesOf(value) || isModule(value));
}

/** The name of a method such as `model.state_dict` that was saved in place of its result. */
export function uncalledMethod(value: Pickled): string | undefined {
  const name = value instanceof Instance && value.kind === "getattr" && value.args[1];
  const givesState = typeof name === "string" && /state_dict$|^(named_)?parameters$/.test(name);
  return givesState ? name : undefined;
}

/** Whether it is a module, what a module's `state_dict` returned, or a plain dict of the same. */
export function isStateDict(value: Pickled, { named }: Members): boolean {
  if (value instanceof Instance && isModule(value)) return true;
  if (stateOf(value).some(([key]) => key === "_metadata")) return true;
  return (
    named.some(([key]) => typeof key === "string" && isParameterName(key)) &&
    named.every(([, member]) => unwrapped(member)?.kind.startsWith("_rebuild_"))
  );
}

/** An object's attributes and slots, or whatever else its `__getstate__` gave. */
export function stateOf(value: Pickled | undefined): Member[] {
  if (!(value instanceof Instance) || value.state === undefined) return [];
  const { state } = value;
  const parts = Array.isArray(state) && state.length <= 2 ? state : [state];
  const isDicts = parts.every((part) => part === null || entriesOf(part));
  if (isDicts) return parts.flatMap((part) => [...(entriesOf(part) ?? [])]);
  return Array.isArray(state) ? [...state.entries()] : [["", state]];
}

function builtFrom(value: Pickled): Member[] {
  return value instanceof Instance ? [...value.args.entries(), ...stateOf(value)] : [];
}

function isModule(value: Instance): boolean {
  const attributes = attributesOf(value);
  return Boolean(attributes?.has("_parameters") && attributes.has("_modules"));
}

function moduleMembers(module: Instance): Members {
  const transient = dig(module, "_non_persistent_buffers_set");
  const left = new Set(itemsOf(transient instanceof Instance ? transient.args[0] : transient));
  const registered = MODULE_GROUPS.flatMap((it) => [...(entriesOf(dig(module, it)) ?? [])]);
  const others = stateOf(module).filter(([key]) => !MODULE_GROUPS.includes(key));
  return {
    named: registered.filter(([key, member]) => member !== null && !left.has(key)),
    unnamed: others.filter(([key]) => PACKED.includes(key)),
    unlisted: [
      ...registered.filter(([key]) => left.has(key)),
      ...others.filter(([key]) => !PACKED.includes(key)),
    ],
  };
}

/**
 * An optimizer object as its `state_dict` would be, with its state numbered. The object itself
 * keys that state by the parameters. Undefined for anything else.
 */
export function asOptimizerStateDict(value: Pickled): Map<Pickled, Pickled> | undefined {
  const attributes = attributesOf(value);
  const [state, groups] = [entriesOf(attributes?.get("state")), attributes?.get("param_groups")];
  if (!attributes || !state || !Array.isArray(groups)) return undefined;
  const numbers = new Map<Pickled, number>();
  const numberOf = (parameter: Pickled) => {
    if (!numbers.has(parameter)) numbers.set(parameter, numbers.size);
    return numbers.get(parameter) as number;
  };
  const numbered = groups.map((group) =>
    new Map(entriesOf(group)).set("params", (itemsOf(dig(group, "params")) ?? []).map(numberOf)),
  );
  return new Map(attributes)
    .set("state", new Map([...state].map(([parameter, slot]) => [numberOf(parameter), slot])))
    .set("param_groups", numbered);
}
