// Chooses the layers that go to fp8 within an error budget, from their effects on the model.
import { counted, formatNumber } from "../../protocol/format";
import type { Effect, LayerEffect } from "../../protocol/fp8-wire";
import { describeEffect, type Fp8Question, formatGradientError } from "../effect";
import { describeRecordedRecipe, labelOfPlan } from "../layer/plans";
import type { LayerRow } from "./rows";

export type MeasuredEffect = Effect & { step: number; loss: number };

export interface ModelEffects extends Fp8Question {
  /** With every layer that was measured in fp8, even those that the kernels refuse. */
  all?: MeasuredEffect & { layers: number };
  /** With the layers that are converted. Absent if there are none. */
  chosen?: MeasuredEffect & {
    layers: number;
    /** Their part of the multiplications in all layers. */
    multiplicationShare: number;
  };
  /** For which training waited. */
  seconds?: number;
  exceededPeak?: boolean;
  /** Why nothing was measured. The decisions then rest on each layer's own multiplications. */
  failure?: string;
}

/** The layers that are worth trying, those that cost the least error for their work first. */
export function inOrderOfWorth(effects: readonly LayerEffect[], budget: number): LayerEffect[] {
  const cost = (it: LayerEffect) => it.gradientError ** 2 / it.multiplications;
  return effects.filter((it) => it.gradientError <= budget).sort((a, b) => cost(a) - cost(b));
}

/** A row with its effect, and with the decision that the budget leaves. */
export function withinBudget(
  row: LayerRow,
  measured: LayerEffect | undefined,
  isChosen: boolean,
  budget: number,
): LayerRow {
  const effect = measured && {
    gradientError: measured.gradientError,
    lossChange: measured.lossChange,
  };
  if (row.decision !== "convert" || isChosen) return { ...row, effect };
  if (!effect) {
    const reason = "Its effect on the model was not measured, as the replayed step did not use it.";
    return { ...row, decision: "unknown", recipe: undefined, reason };
  }
  const limit = `the budget of ${formatGradientError(budget)}`;
  const reason =
    effect.gradientError <= budget
      ? `Beside the layers that cost less, it does not fit ${limit}.`
      : `It alone is over ${limit}.`;
  const already = row.runs ? `It already runs ${describeRecordedRecipe(row.runs)}. ` : "";
  return { ...row, effect, decision: "keep", recipe: undefined, reason: already + reason };
}

export function describeEffects({ all, chosen, failure, ...rest }: ModelEffects): string[] {
  if (failure) return [`The effect on the model's loss and gradients was not measured. ${failure}`];
  const label = labelOfPlan(rest.recipe);
  const budget = formatGradientError(rest.budget);
  const when = ({ step, loss }: MeasuredEffect) => `step ${step}, loss ${formatNumber(loss)}`;
  const isAll = chosen?.layers === all?.layers;
  return [
    chosen
      ? `With the ${counted(chosen.layers, "converted layer")} in ${label}, ${describeEffect(chosen)} (${when(chosen)}).`
      : `No layer goes to ${label} within a budget of ${budget} for the gradients.`,
    chosen &&
      !isAll &&
      `The conversion covers ${formatGradientError(chosen.multiplicationShare)} of the multiplications.`,
    chosen && `The budget for the gradients is ${budget}.`,
    all && !isAll && `With all ${all.layers} in fp8, ${describeEffect(all)} (${when(all)}).`,
    rest.exceededPeak && "The replays needed more memory than training itself has used.",
  ].filter((sentence) => typeof sentence === "string");
}
