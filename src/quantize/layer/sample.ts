import { uniformAt } from "../../numeric/rounding";

/**
 * Draws about `count` lines, each with a chance in proportion to its energy, and weighs each by
 * the inverse of that chance. A few outliers often hold most of a product, and an even sample
 * would miss them; here they are drawn for certain. The draw is the same every time.
 */
export function drawLines(
  energies: Float64Array,
  count: number,
): { lines: number[]; weights: number[] } {
  const live = [...energies.keys()].filter((line) => (energies[line] as number) > 0);
  if (live.length <= count) return { lines: live, weights: live.map(() => 1) };

  const ascending = energies.toSorted();
  const totals = new Float64Array(ascending.length);
  ascending.reduce((total, energy, index) => {
    totals[index] = total + energy;
    return total + energy;
  }, 0);
  // Take the largest lines for certain, until the next one's chance falls below 1.
  let [last, left] = [ascending.length - 1, count];
  while (left > 1 && (ascending[last] as number) * left >= (totals[last] as number))
    [last, left] = [last - 1, left - 1];
  const certain = (totals[last] as number) / left;

  // Equal steps through a shuffled order fix the count, and cannot fall in step with the heads.
  const shuffled = live.toSorted((a, b) => uniformAt(0, a) - uniformAt(0, b));
  const drawn: [line: number, weight: number][] = [];
  let reached = 0.5;
  for (const line of shuffled) {
    const chance = Math.min(1, (energies[line] as number) / certain);
    reached += chance;
    if (reached < 1) continue;
    reached -= 1;
    drawn.push([line, 1 / chance]);
  }
  drawn.sort(([a], [b]) => a - b);
  return { lines: drawn.map(([line]) => line), weights: drawn.map(([, weight]) => weight) };
}

/** How many lines of each side a product can take within `budget` multiplications. */
export function linesWithin(
  budget: number,
  left: number,
  right: number,
  depth: number,
): [number, number] {
  const cells = Math.max(budget / depth, MIN_LINES ** 2);
  const side = Math.floor(Math.sqrt(cells));
  if (left <= side) return [left, Math.min(right, Math.floor(cells / left))];
  if (right <= side) return [Math.min(left, Math.floor(cells / right)), right];
  return [side, side];
}

const MIN_LINES = 32;
