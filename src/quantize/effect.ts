// What a recipe does to a model's loss and gradients, and how that is put in words.
import { formatBriefly, formatNumber, formatShare } from "../protocol/format";
import type { Effect, Fp8Recipe } from "../protocol/fp8-wire";

export interface Fp8Question {
  recipe: Fp8Recipe;
  /** The largest relative L2 error of the model's gradients that is accepted. */
  budget: number;
}

/** The budget is a rule of thumb, the same as the limit for one multiplication. */
export const DEFAULT_QUESTION: Fp8Question = { recipe: "rowwise", budget: 0.1 };

/** Reads "5%" or "0.05". Undefined for anything else, such as a bare 5, which could mean either. */
export function parseBudget(text: string): number | undefined {
  const [, digits, percent] = /^\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*$/.exec(text) ?? [];
  const budget = Number(digits) / (percent ? 100 : 1);
  return budget > 0 && Number.isFinite(budget) && (percent || budget < 1) ? budget : undefined;
}

export function formatGradientError(error: number): string {
  if (!Number.isFinite(error)) return "Inf";
  return error < 1 ? formatShare(error) : `${formatNumber(Math.round(error * 100))}%`;
}

export function formatLossChange(change: number): string {
  return `${change > 0 ? "+" : ""}${formatBriefly(Number(change.toPrecision(2)))}`;
}

/** "the gradients change by 12% and the loss by +0.04" */
export function describeEffect({ gradientError, lossChange }: Effect): string {
  return Number.isFinite(gradientError)
    ? `the gradients change by ${formatGradientError(gradientError)} and the loss by ${formatLossChange(lossChange)}`
    : "the gradients are not finite";
}
