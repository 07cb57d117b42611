import type { Caveats } from "../../src/run/pages";

/** What to say where a run has no findings. Undefined if no step was checked for any. */
export function describeNoFindings(
  { unwatched, caveats }: Caveats,
  run = "this run",
): string | undefined {
  if (!unwatched)
    return `No findings in ${caveats.length > 0 ? "what was recorded of " : ""}${run}`;
  return unwatched.watched === "some" ? "No findings in the steps that were watched" : undefined;
}
