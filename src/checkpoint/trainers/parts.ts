// What the checks of several trainers ask about a save.
import { isModelFile } from "../layouts/file-names";
import type { Save } from "./save";

export function hasWeights({ folder, parts }: Save): boolean {
  return folder.files().some(isModelFile) || parts.some((name) => !name.startsWith("optimizer_"));
}

export function hasOptimizer({ folder, parts, engine }: Save): boolean {
  return (
    engine !== undefined ||
    parts.includes("optimizer_0") ||
    folder.files().some((file) => /^(rank\d+-of-\d+-)?optimizer\.(pt|bin)(_\d.*)?$/.test(file))
  );
}

/** The files that `name` gives for ranks below `count`, or below the highest one, and are not there. */
export function missingRanks(
  { folder }: Save,
  name: (rank: number) => string,
  count = 0,
): string[] {
  const ranks = new Set(
    folder.files().flatMap((file) => {
      const rank = Number(/\d+/.exec(file)?.[0]);
      return file === name(rank) ? rank : [];
    }),
  );
  const end = [...ranks].reduce((most, rank) => Math.max(most, rank + 1), count);
  const missing = [];
  for (let rank = 0; rank < end && missing.length <= MAX_NAMED; rank++) {
    if (!ranks.has(rank)) missing.push(name(rank));
  }
  return missing;
}

const MAX_NAMED = 4;

/** "a, b and c", and no more than a few. */
export function joined(names: readonly string[]): string {
  const shown = names.length > MAX_NAMED ? [...names.slice(0, MAX_NAMED), "others"] : names;
  return shown.join(", ").replace(/, (?!.*, )/, " and ");
}

export const OTHER_RANDOM_NUMBERS =
  "a resumed run draws other random numbers than this one would have, and does not say so";
