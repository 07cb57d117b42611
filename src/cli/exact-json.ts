import { toJson } from "../protocol/json";

/** One line of JSON that keeps what `JSON.stringify` cannot: 64-bit integers, and -0. */
export function toExactJson(value: unknown): string {
  if (typeof value === "bigint") return String(value);
  if (Object.is(value, -0)) return "-0.0";
  if (Array.isArray(value)) return `[${value.map(toExactJson).join(", ")}]`;
  if (typeof value !== "object" || value === null) return toJson(value);
  const fields = Object.entries(value)
    .filter(([, field]) => field !== undefined)
    .map(([key, field]) => `${toJson(key)}: ${toExactJson(field)}`);
  return `{${fields.join(", ")}}`;
}
