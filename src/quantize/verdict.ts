// A check in words, the same on the page and in the terminal.
import type { Statistics } from "../numeric/statistics";
import { counted, formatNumber, formatShare } from "../protocol/format";
import type { RecipeResult, TensorCheck } from "./check";

/** Any bell curve has a few values next to zero, so less underflow than this is not reported. */
export const NOTABLE_UNDERFLOW = 0.01;

export type Health = "overflows" | "underflows" | "fits";

export function healthOf({ sqnrDb, saturation, underflow, clipsByDesign }: RecipeResult): Health {
  if ((saturation > 0 && !clipsByDesign) || sqnrDb === -Infinity) return "overflows";
  return underflow >= NOTABLE_UNDERFLOW ? "underflows" : "fits";
}

export function formatSqnr({ sqnrDb }: { sqnrDb: number }): string {
  if (Number.isFinite(sqnrDb)) return `${sqnrDb.toFixed(1)} dB`;
  return sqnrDb > 0 ? "exact" : "overflow";
}

/** The root-mean-square error as a share of the tensor's own root mean square. */
export function formatError({ sqnrDb }: { sqnrDb: number }): string {
  if (sqnrDb === -Infinity) return "Inf";
  const share = 10 ** (-sqnrDb / 20);
  return share < 1 ? formatShare(share) : `${formatNumber(Math.round(share * 100))}%`;
}

/** Signed, since its direction is what matters. */
export function formatBias({ bias }: { bias: number }): string {
  if (!Number.isFinite(bias)) return "Inf";
  if (Math.abs(bias) < 1e-4) return formatShare(Math.abs(bias));
  return `${bias < 0 ? "-" : "+"}${Number((Math.abs(bias) * 100).toPrecision(2))}%`;
}

const list = (items: string[]) => new Intl.ListFormat("en").format(items);

/** "3 Inf and 1 NaN", or "" if there are none. */
export function describeNonFinite({ nan, inf }: Statistics): string {
  const parts = [inf > 0 && counted(inf, "Inf", "Inf"), nan > 0 && counted(nan, "NaN", "NaN")];
  return parts.filter(Boolean).join(" and ");
}

export interface Verdict {
  severity: "error" | "warning" | "ok";
  sentence: string;
}

export function verdict({ statistics, results }: TensorCheck): Verdict {
  const { count, nan, inf, zeros } = statistics;
  if (nan + inf > 0) {
    const rest = counted(count - nan - inf, "value");
    return {
      severity: "error",
      sentence: `This tensor already holds ${describeNonFinite(statistics)}, which no format can repair, so the figures and scales here cover only the other ${rest}.`,
    };
  }
  if (zeros === count) {
    return { severity: "ok", sentence: "Every value is zero, so each format holds it exactly." };
  }

  // Each plain format is a choice of its own, but of the scaled recipes only the best matters.
  const plain = results.filter(({ scale }) => !scale);
  const scaled = results.filter(({ scale }) => scale);
  const fitting = plain.filter((result) => healthOf(result) === "fits");
  const clauses = plain
    .filter((result) => !fitting.includes(result))
    .map((result) => `${result.label} ${outcome(result, statistics)}`);
  if (fitting.length > 0) {
    const labels = list(fitting.map(({ label }) => label));
    clauses.push(`${labels} ${fitting.length > 1 ? "cover" : "covers"} this tensor's range`);
  }
  const [best] = scaled;
  if (best) {
    const subject = scaled.length > 1 ? `the best scaled recipe, ${best.label},` : best.label;
    clauses.push(`${subject} ${outcome(best, statistics)}`);
  }

  const healths = [...plain, ...scaled.slice(0, 1)].map(healthOf);
  const harm = healths.includes("underflows") ? "warning" : "ok";
  return {
    severity: healths.includes("overflows") ? "error" : harm,
    sentence: `${clauses.join("; ").replace(/^the/, "The")}.`,
  };
}

function outcome(result: RecipeResult, { count, absmax }: Statistics): string {
  switch (healthOf(result)) {
    case "overflows": {
      if (result.saturation === 0) return "overflows float32 when it is read back";
      const verb = result.sqnrDb === -Infinity ? "overflows on" : "clips";
      const values = counted(Math.round(result.saturation * count), "value");
      const limit = formatNumber(result.format.max / (result.scale?.min ?? 1));
      return `${verb} ${values} (the largest is ${formatNumber(absmax ?? 0)} and the limit is ${limit})`;
    }
    case "underflows":
      return `flushes ${formatShare(result.underflow)} of the non-zero values to zero`;
    case "fits":
      return result.sqnrDb === Infinity ? "is exact" : `adds ${formatError(result)} error`;
  }
}

export interface Remark {
  recipes: string;
  effect: string;
}

/** What the real recipes would do with the NaN or Inf. */
export function nonFiniteEffects({ results }: TensorCheck): Remark[] {
  return grouped(results, ({ onNonFinite }) => (onNonFinite ? [onNonFinite] : []));
}

/** The quirks that this tensor meets, and why some recipes are missing. */
export function remarksOn({ results, skipped }: TensorCheck): Remark[] {
  return [
    ...grouped(results, ({ caveats }) => caveats),
    ...grouped(skipped, ({ reason }) => [`Left out: ${reason}`]),
  ];
}

/** Takes together the recipes of which the same is said. */
export function grouped<Item extends { label: string }>(
  items: readonly Item[],
  said: (item: Item) => string[],
): Remark[] {
  return [...new Set(items.flatMap(said))].map((effect) => ({
    recipes: list(items.filter((item) => said(item).includes(effect)).map(({ label }) => label)),
    effect,
  }));
}
