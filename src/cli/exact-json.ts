import { toJson } from "../protocol/json";

/** One line of JSON that keeps what `JSON.stringify` cannot: 64-bit integers, and -0. */
export function toExactJson(value: unknown): string {
  // The usual cases come first: `toJson` is slow over 200,000 tensors.
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "bigint") return String(value);
  if (Object.is(value, -0)) return "-0.0";
  if (Number.isFinite(value)) return String(value);
  if (Array.isArray(value)) return `[${value.map(toExactJson).join(", ")}]`;
  if (typeof value !== "object" || value === null) return toJson(value);
  let fields = "";
  for (const key of Object.keys(value)) {
    const field = (value as Record<string, unknown>)[key];
    if (field !== undefined)
      fields += `${fields && ", "}${JSON.stringify(key)}: ${toExactJson(field)}`;
  }
  return `{${fields}}`;
}
