// Watches, hovers and the Debug Console's expressions.
import { type Check, parseExpression } from "../../expression/parse";
import { CAST_STATISTICS } from "../../expression/vocabulary";
import { Failure } from "../../failure";
import { runJob } from "../../node/tensors/run-job";
import type { At } from "../../protocol/debug-wire";
import type { Expression } from "../../protocol/expression";
import { formatShare } from "../../protocol/format";
import type { Result } from "../../protocol/wire";
import { defaultRecipes, RECIPE_NAMES } from "../../quantize/catalog";
import type { RecipeResult } from "../../quantize/check";
import { formatSqnr, verdict } from "../../quantize/verdict";
import { describeType, joinParts } from "../../run/describe";
import type { Stop, StopFrame } from "../stop/stop";
import { formatValue, layerVariable, tensorVariable, type Variable } from "../stop/variables";
import { evaluateRecorded } from "./recorded-values";

/** A tensor this small is shown by its values. */
const INLINE_VALUES = 8;
const SHARES = [...CAST_STATISTICS, "zeros"];
const LONG_NAMES: Record<string, string> = { bf16: ":bfloat16", fp16: ":float16" };

export async function evaluate(
  text: string,
  stop: Stop,
  frame: StopFrame,
  isHover: boolean,
): Promise<Variable> {
  const expression = parseExpression(text);
  const at = { ...frame.at, inSource: isHover };
  if (expression.type === "check") return check(text, expression, stop, at);
  const result = stop.isLive
    ? await stop.client.request("evaluate", { expression, at })
    : evaluateRecorded(expression, stop, frame, isHover);
  return present(text, expression, result, stop, at);
}

function present(
  name: string,
  expression: Expression,
  { value, text, tensor, first, layer }: Result<"evaluate">,
  stop: Stop,
  at: At,
): Variable {
  const known = layer && stop.layers.named(layer);
  if (known) return layerVariable(stop, known, at);
  if (tensor && expression.type === "tensor") {
    const subject = { process: stop.process.id, title: name, tensor: { expression, at } };
    const source = first && { subject, firstValues: async () => first };
    const variable = tensorVariable({ ...tensor, name }, source);
    if (!first || first.length === 0 || first.length > INLINE_VALUES) return variable;
    const values = first.map(formatValue).join(", ");
    if (tensor.shape.length === 0) return { name, value: values };
    return { ...variable, value: `${describeType(tensor)} · [${values}]` };
  }
  if (typeof value !== "number") {
    return { name, value: text ?? String(value ?? "not known on this step") };
  }
  const isShare = expression.type === "statistic" && SHARES.includes(expression.name);
  return { name, value: isShare && value >= 0 ? formatShare(value) : formatValue(value) };
}

/** The tensor comes here, to the same kernels that Check Layer runs. */
async function check(name: string, { of, filters }: Check, stop: Stop, at: At): Promise<Variable> {
  const recipes = filters.length > 0 ? [...new Set(filters.flatMap(recipesLike))] : undefined;
  const tensor = of.path.join(".");
  const { data } = await stop.client.download("tensor", { expression: of, at, name: tensor });
  const location = { name: tensor, bytes: data };
  const outcome = (await runJob("report", { location, tensor, recipes })).reports[0]?.outcome;
  if (outcome?.kind !== "checked") {
    throw new Failure("cannot-check", outcome?.message ?? `${tensor} could not be checked.`);
  }
  const { results, skipped } = outcome.check;
  const rows = [
    ...results.map((result) => ({ name: result.recipe, value: describeResult(result) })),
    ...skipped.map(({ recipe, reason }) => ({ name: recipe, value: reason })),
  ];
  if (rows[0] && rows.length === 1) return { name, value: rows[0].value };
  return { name, value: verdict(outcome.check).sentence, children: () => rows };
}

/** A recipe by its name, or else the usual ones, or else any, that have the word in theirs. */
function recipesLike(word: string): string[] {
  const isLike = (name: string) => name.includes(LONG_NAMES[word] ?? word);
  const choices = [RECIPE_NAMES.filter((name) => name === word), defaultRecipes(), RECIPE_NAMES];
  const found = choices.map((names) => names.filter(isLike)).find((names) => names.length > 0);
  if (found) return found;
  const advice = `Choose from ${defaultRecipes().join(", ")}, or give a part of one.`;
  throw new Failure("unknown-recipe", `There is no recipe like ${word}. ${advice}`);
}

function describeResult(result: RecipeResult): string {
  return joinParts([
    formatSqnr(result),
    `${formatShare(result.underflow)} underflow`,
    `${formatShare(result.saturation)} saturation`,
  ]);
}
