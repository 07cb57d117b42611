import * as v from "valibot";

/** JSON has no NaN or infinities, so they travel as the strings JavaScript prints for them. */
export const FloatSchema = v.union([
  v.number(),
  v.pipe(v.picklist(["NaN", "Infinity", "-Infinity"]), v.transform(Number)),
]);

/** `JSON.stringify`, but non-finite numbers become strings where it would write `null`. */
export function toJson(value: unknown, indent?: number): string {
  return JSON.stringify(
    value,
    (_key, item) => (typeof item === "number" && !Number.isFinite(item) ? String(item) : item),
    indent,
  );
}
