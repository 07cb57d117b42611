// The plain values of a pickle, as metadata.
import { holdsText, scalarOf } from "./numpy";
import { entriesOf, Global, Instance, itemsOf, type Pickled, Unread } from "./pickled";

const MAX_TEXT = 500;
const MAX_SHOWN_ITEMS = 8;

/** Undefined for anything that may hold a tensor, or is worth going into. */
export function asText(value: Pickled): string | undefined {
  const items = itemsOf(value);
  if (items) {
    if (!items.every(isPlain)) return undefined;
    const shown = items.slice(0, MAX_SHOWN_ITEMS).map(asText).join(", ");
    return items.length > MAX_SHOWN_ITEMS ? `[${shown}, … ${items.length} items]` : `[${shown}]`;
  }
  if (value === null) return "None";
  if (typeof value === "string")
    return value.length > MAX_TEXT ? `${value.slice(0, MAX_TEXT)}…` : value;
  if (typeof value !== "object") return String(value);
  if (value instanceof Global) return `${value.module}.${value.name}`;
  if (value instanceof Unread) return `(${value.bytes.size} bytes)`;
  if (entriesOf(value)?.size === 0) return "{}";
  if (value instanceof Instance && holdsText(value)) return "(NumPy text or times)";
  if (!(value instanceof Instance) || value.state || value.items || value.entries) return undefined;
  if (value.kind === "encode") return "(bytes)";
  const scalar = scalarOf(value);
  if (scalar !== undefined) return String(scalar);
  // An enum, a path or a device.
  const isSimple =
    value.callee instanceof Global &&
    value.args.length <= MAX_SHOWN_ITEMS &&
    value.args.every((arg) => typeof arg !== "object");
  return isSimple ? `${value.kind}(${value.args.map(asText).join(", ")})` : undefined;
}

function isPlain(item: Pickled): boolean {
  return item === null || typeof item !== "object" || scalarOf(item) !== undefined;
}

/** The numbers in a value that `asText` describes, if one of them is NaN or Inf. */
export function numbersIfNonFinite(value: Pickled): number[] | undefined {
  const items = itemsOf(value) ?? [value];
  const isNonFinite = (it: unknown) => typeof it === "number" && !Number.isFinite(it);
  if (!items.some((item) => isNonFinite(scalarOf(item) ?? item))) return undefined;
  return items.map((item) => scalarOf(item) ?? item).filter((it) => typeof it === "number");
}
