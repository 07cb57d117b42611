// Names the tensors in a pickled object, and turns the rest of it into metadata.
import { type Checkpoint, dotted, emptyCheckpoint, type StoredTensor } from "../checkpoint";
import { overLimit } from "../failures";
import { LIMITS } from "../limits";
import { nameBySavedNames, nameByShape } from "../optimizer-names";
import type { Archive } from "./archive";
import {
  attributesOf,
  entriesOf,
  Global,
  Instance,
  itemsOf,
  type Pickled,
  Unread,
} from "./pickled";
import { empty, tensorOf, unwrapped } from "./tensors";

// Metadata is for people to read. Rules need only its top levels, which are always kept.
const MAX_METADATA = 5000;
const ALWAYS_KEPT_DEPTH = 2;
const MAX_PER_CONTAINER = 500;
const MAX_TEXT = 500;
const MAX_SHOWN_ITEMS = 8;

type Child = [key: Pickled, value: Pickled];

export function contentsOf(archive: Archive, root = archive.root): Checkpoint {
  const checkpoint = { ...emptyCheckpoint(archive.name, archive.format), size: archive.size };
  const { tensors, metadata } = checkpoint;
  const ancestors = new Set<Pickled>();
  const described = new Set<Pickled>();
  const visited = new Set<Pickled>();
  const names = new Set<string>();
  let repeats = 0;
  let children = 0;

  function add(tensor: StoredTensor, path: string): void {
    // {"a.b": x, "a": {"b": y}} would give two tensors one name.
    tensor.name = names.has(path) ? `${path}#${tensors.length}` : path;
    names.add(path);
    if (tensors.push(tensor) > LIMITS.tensors) {
      throw overLimit(archive.name, LIMITS.tensors, "tensors");
    }
  }

  function note(path: string, text: string): void {
    const limit = ancestors.size <= ALWAYS_KEPT_DEPTH ? 4 * MAX_METADATA : MAX_METADATA;
    if (metadata.size < limit) metadata.set(path, text);
  }

  /** `lists` is false among an unknown object's attributes, whose tensors are not state. */
  function visit(value: Pickled, path: string, lists: boolean): void {
    const tensor = lists ? tensorOf(archive, value) : undefined;
    if (tensor) {
      add(tensor, path);
      return;
    }
    const inside = ancestors.has(value) || described.has(value) ? undefined : childrenOf(value);
    if (!inside) return;
    if (!lists) described.add(value);
    children += inside.children.length;
    if (visited.has(value) && ++repeats > LIMITS.repeats) {
      throw overLimit(archive.name, LIMITS.repeats, "repeated references to dicts and lists");
    }
    visited.add(value);
    if (ancestors.size >= LIMITS.nesting) {
      if (!lists) return;
      throw overLimit(archive.name, LIMITS.nesting, "levels of nesting");
    }

    ancestors.add(value);
    const before = tensors.length;
    let notes = 0;
    for (const [key, child] of inside.children) {
      // Counted too, since one long list can be referred to many times.
      children += itemsOf(child)?.length ?? 0;
      if (children > LIMITS.pickleInstructions) {
        throw overLimit(archive.name, LIMITS.pickleInstructions, "items");
      }
      const text = asText(child);
      if (text !== undefined && ++notes > MAX_PER_CONTAINER) continue;
      const name = dotted(path, typeof key === "string" ? key : (asText(key) ?? "?"));
      if (name.length > LIMITS.nameLength) {
        throw overLimit(archive.name, LIMITS.nameLength, "characters in a name");
      }
      if (text === undefined) visit(child, name, lists && inside.isState);
      else note(name, text);
    }
    ancestors.delete(value);
    nameBySavedNames(value, tensors, before);

    const wrapper = lists && tensors.length === before ? unwrapped(value) : undefined;
    if (wrapper?.kind === WRAPPER) {
      add(empty(archive, wrapper.args.slice(1), "its class keeps them in a form of its own"), path);
    }
  }

  const text = asText(root);
  if (text === undefined) visit(root, "", true);
  else if (text !== "{}") note("", text);
  nameByShape(tensors);
  return checkpoint;
}

/** A tensor subclass with no storage, such as a DTensor. Its real tensors are attributes. */
const WRAPPER = "_rebuild_wrapper_subclass";

function childrenOf(value: Pickled): { children: Child[]; isState: boolean } | undefined {
  const state = (children: Iterable<Child> = []) => ({ children: [...children], isState: true });
  if (Array.isArray(value)) return state(value.entries());
  const entries = entriesOf(value);
  if (entries) return state(entries);
  if (!(value instanceof Instance)) return undefined;

  const inner = unwrapped(value);
  if (inner?.kind === WRAPPER) return state(attributesOf(inner));
  const attributes = attributesOf(value);
  if (attributes?.has("_parameters") && attributes.has("_modules")) {
    const transient = attributes.get("_non_persistent_buffers_set");
    const skipped = itemsOf(transient instanceof Instance ? transient.args[0] : transient) ?? [];
    const members = ["_parameters", "_buffers", "_modules"].flatMap((group) => [
      ...(entriesOf(attributes.get(group)) ?? []),
    ]);
    const left = new Set(skipped);
    return state(members.filter(([key, member]) => member !== null && !left.has(key)));
  }
  const isScripted = value.callee instanceof Global && value.callee.module.startsWith("__torch__");
  if (isScripted) return state(attributes);
  if (value.items) return state(value.items.entries());
  if (attributes) return { children: [...attributes], isState: false };
  return value.isNew ? state(value.args.entries()) : undefined;
}

/** Undefined for anything that may hold a tensor, or is worth going into. */
function asText(value: Pickled): string | undefined {
  const items = itemsOf(value);
  if (items) {
    const isPlain = (item: Pickled) => item === null || typeof item !== "object";
    if (!items.every(isPlain)) return undefined;
    const shown = items.slice(0, MAX_SHOWN_ITEMS).map(asText).join(", ");
    return items.length > MAX_SHOWN_ITEMS ? `[${shown}, … ${items.length} items]` : `[${shown}]`;
  }
  if (value === null) return "None";
  if (typeof value === "string")
    return value.length > MAX_TEXT ? `${value.slice(0, MAX_TEXT)}…` : value;
  if (typeof value !== "object") return String(value);
  if (value instanceof Global) return `${value.module}.${value.name}`;
  if (value instanceof Unread) return `(${value.length} bytes)`;
  if (entriesOf(value)?.size === 0) return "{}";
  if (!(value instanceof Instance) || value.state || value.items || value.entries) return undefined;
  // An enum, a path or a device.
  const isSimple =
    value.args.length <= MAX_SHOWN_ITEMS && value.args.every((arg) => typeof arg !== "object");
  if (value.kind === "encode") return "(bytes)";
  return isSimple ? `${value.kind}(${value.args.map(asText).join(", ")})` : undefined;
}
