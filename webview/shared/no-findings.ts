import type { Caveats } from "../../src/run/pages";

/** What to say where a run has no findings. Undefined if no step was checked for any. */
export function describeNoFindings({ unwatched, caveats }: Caveats): string | undefined {
  const none = "No numerical errors or warnings";
  if (!unwatched) return caveats.length > 0 ? `${none} in what was recorded` : none;
  return unwatched.watched === "some" ? `${none} in the steps that were watched` : undefined;
}
