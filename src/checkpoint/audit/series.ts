import type { AuditFinding } from "./finding";
import { verdictOn } from "./verdict";

export interface Audited {
  path: string;
  step?: number;
  findings: AuditFinding[];
}

export function isClean({ findings }: Pick<Audited, "findings">): boolean {
  return verdictOn(findings).isClean;
}

/**
 * Oldest first: by step where all have one, or else by when they were written. Copying resets
 * those times, so names that differ only in a number go by that number.
 */
export function inOrderOfSaving<Entry extends { path: string; step?: number; modified: number }>(
  byName: readonly Entry[],
): Entry[] {
  const stepped = byName.filter(({ step }) => step !== undefined);
  if (stepped.length === byName.length)
    return byName.toSorted((a, b) => (a.step ?? 0) - (b.step ?? 0) || a.modified - b.modified);
  const patterns = new Set(byName.map(({ path }) => path.replace(/\d+/g, "0")));
  return patterns.size === 1 ? [...byName] : byName.toSorted((a, b) => a.modified - b.modified);
}

export function lastClean<Entry extends Pick<Audited, "findings">>(series: readonly Entry[]) {
  return series.findLast(isClean);
}
