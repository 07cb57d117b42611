// What every event's schema is made of.
import * as v from "valibot";
import { Count } from "./tensor-summary";

export const Location = { file: v.optional(v.string()), line: v.optional(Count) };

export function event<const Type extends string, const Entries extends v.ObjectEntries>(
  type: Type,
  entries: Entries,
) {
  return v.object({ type: v.literal(type), seq: Count, time: v.number(), ...entries });
}
