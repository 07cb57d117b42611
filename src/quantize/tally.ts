// Reads one share of a tensor's rows, and sums up what each recipe does to it.
import type { Kernels, Summary } from "../numeric/kernels";
import { type Share, scan } from "../numeric/scan";
import { addSummary, emptySummary } from "../numeric/statistics";
import { type Progress, stage, type Tensor } from "../numeric/tensor";
import {
  countValues,
  countValuesByRow,
  harmTo,
  isCountable,
  isRowwise,
  summaryOf,
  type ValueCounts,
} from "./counted";
import { addHarm, type Harm, noHarm, noteScales } from "./harm";
import type { Recipe } from "./recipe";
import { scalerFor, viewFor } from "./scaler";
import { needsSurvey, survey } from "./survey";

/** Plain data, which adds up over shares. */
export interface Tally {
  /** `magnitude` is Σ|x|. */
  summary: Summary & { magnitude: number };
  /** By recipe name. A recipe with one scale for all rows may be left to `counted`. */
  harms: Map<string, Harm>;
  counted: ValueCounts[];
}

/** What a survey and a count cost, roughly, where measuring one recipe costs 1. */
const LIGHT_PASS = 0.5;

export function tally(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  share: Share,
  progress: Progress,
): Tally {
  const countable = recipes.filter((recipe) => isCountable(kernels, tensor, recipe));
  const countEnd =
    countable.length > 0 ? LIGHT_PASS / (LIGHT_PASS + recipes.length - countable.length) : 0;
  const harms = new Map<string, Harm>();
  let counted: ValueCounts[] = [];
  let streamed = recipes.filter((recipe) => !countable.includes(recipe));

  if (countable.length > 0) {
    const counting = stage(progress, 0, countEnd);
    const rowwise = countable.filter(isRowwise);
    const classes =
      rowwise.length > 0 && countValuesByRow(kernels, tensor, rowwise, share, counting);
    counted = classes || countValues(kernels, tensor, share, counting);
    if (!classes) streamed = streamed.concat(rowwise);
    for (const recipe of classes ? rowwise : []) {
      const parts = (classes || []).map((rows) => harmTo(rows, recipe, rows.amax));
      harms.set(recipe.name, parts.reduce(addHarm, noHarm()));
    }
  }

  // Recipes that flatten the tensor cut it into other chunks, and so take a pass of their own.
  const isFlat = ({ scaling }: Recipe) => scaling?.grain.kind === "flat";
  const passes = [streamed.filter((it) => !isFlat(it)), streamed.filter(isFlat)];
  const summary = summaryOf(counted);
  let isSummed = countable.length > 0;
  let done = countEnd;
  for (const pass of passes.filter(({ length }) => length > 0)) {
    const from = done;
    done += ((1 - countEnd) * pass.length) / streamed.length;
    const view = viewFor(pass[0] as Recipe, tensor);
    const found = stream(
      kernels,
      view,
      pass,
      share,
      stage(progress, from, done),
      isSummed ? undefined : summary,
    );
    for (const [name, harm] of found) harms.set(name, harm);
    isSummed = true;
  }
  return { summary, harms, counted };
}

/** The tallies of all shares, as the whole tensor's. */
export function combine(tallies: readonly Tally[], recipes: readonly Recipe[]) {
  const summary = { ...emptySummary(), magnitude: 0 };
  for (const part of tallies) {
    addSummary(summary, part.summary);
    summary.magnitude += part.summary.magnitude;
  }
  const harms = recipes.map((recipe) =>
    tallies
      .flatMap(
        ({ harms, counted }) =>
          harms.get(recipe.name) ?? counted.map((it) => harmTo(it, recipe, summary.absmax)),
      )
      .reduce(addHarm, noHarm()),
  );
  return { summary, harms };
}

function stream(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  share: Share,
  progress: Progress,
  summary?: Tally["summary"],
): [string, Harm][] {
  const isSurveyed = recipes.some((recipe) => needsSurvey(kernels, tensor, recipe));
  const surveyEnd = isSurveyed ? LIGHT_PASS / (LIGHT_PASS + recipes.length) : 0;
  const surveyed = survey(kernels, tensor, recipes, "drop", stage(progress, 0, surveyEnd));
  const trials = recipes.map((recipe) => {
    const harm = noHarm();
    const scaler = scalerFor(kernels, recipe, surveyed, ({ multipliers }, peaks) =>
      noteScales(harm, multipliers, peaks),
    );
    return { recipe, harm, scaler };
  });

  const { quantizer } = kernels;
  for (const chunk of scan(kernels, tensor, stage(progress, surveyEnd, 1), share)) {
    const part = summary && kernels.summarize();
    if (!part || part.nan + part.inf > 0) kernels.dropNonFinite();
    if (summary && part) {
      addSummary(summary, part);
      summary.magnitude += quantizer.sumMagnitudes(chunk);
    }
    for (const { recipe, harm, scaler } of trials) {
      addHarm(harm, quantizer.measure(recipe, chunk, scaler.scalesOf(chunk)));
    }
  }
  return trials.map(({ recipe, harm }) => [recipe.name, harm]);
}
