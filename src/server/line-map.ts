import { diffArrays } from "diff";

/** Past this many changed lines the diff gets slow, and the file is hardly the one that ran. */
const MOST_CHANGES = 400;

/**
 * Where each line of `before` is in `after`, both from 0. A line that was edited or deleted is
 * absent. Indentation does not count, so code that moves into a block keeps its marks.
 */
export function mapLines(before: string, after: string): Map<number, number> {
  const changes = diffArrays(linesOf(before), linesOf(after), { maxEditLength: MOST_CHANGES });
  const map = new Map<number, number>();
  let old = 0;
  let current = 0;
  for (const { added, removed, count } of changes ?? []) {
    if (added) current += count;
    else if (removed) old += count;
    else for (let kept = 0; kept < count; kept++) map.set(old++, current++);
  }
  return map;
}

function linesOf(text: string): string[] {
  return text.split(/\r\n|\r|\n/).map((line) => line.trim());
}
