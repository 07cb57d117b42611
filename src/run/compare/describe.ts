// A comparison of two runs in words, the same in the editor and in a terminal.
import { counted, formatNumber, formatShare, shortDtype } from "../../protocol/format";
import type { Comparison, FirstDifference, RunSummary } from "./compare";
import type { Figure } from "./full-record";
import type { LayerDifference } from "./layers";
import type { Difference } from "./settings";
import type { StepDifference } from "./steps";

export interface Account {
  headline: string;
  /** Where and how they part. */
  findings: string[];
  /** What was not compared. */
  caveats: string[];
}

const FIGURES: Record<Figure, string> = {
  loss: "loss",
  gradNorm: "gradient norm",
  unclippedGradNorm: "gradient norm before clipping",
  lossScale: "loss scale",
};

export function describeComparison(comparison: Comparison): Account {
  const { verdict, firstDifference: first, otherModel } = comparison;
  const isComparable = verdict !== "different-models" && verdict !== "not-compared";
  const findings = [
    otherModel,
    first && describeFirst(first, comparison),
    ...(first && isComparable ? [describeLayer(first, comparison), describeSize(comparison)] : []),
  ];
  return {
    headline: headlineOf(comparison),
    findings: findings.filter((it) => typeof it === "string"),
    caveats: [...describeCoverage(comparison), ...comparison.caveats],
  };
}

function headlineOf({ verdict, firstDifference, compared, a, b }: Comparison): string {
  const where = `step ${firstDifference?.step}${firstDifference?.module ? `, in ${named(firstDifference.module)}` : ""}`;
  const steps = counted(compared.steps, "step");
  switch (verdict) {
    case "identical":
      return `The runs are identical: the same loss and gradient norm on ${compared.steps === 1 ? "their one step" : `all ${steps}`}, bit for bit.`;
    case "identical-where-compared":
      return `The runs agree bit for bit on the ${steps} that both recorded. The rest was not compared.`;
    case "within-rounding":
      return `The runs first differ at ${where}, and stay within rounding on the ${steps} compared.`;
    case "diverged":
      if (firstDifference?.step === 0 && a.resumes.includes(null) !== b.resumes.includes(null)) {
        return "The runs differ from step 0, but one resumed from an unknown step, so their steps may not line up.";
      }
      return `The runs diverge. They first differ at ${where}.`;
    case "different-models":
      return "These are runs of different models, so they are not expected to match.";
    case "not-compared":
      return `The runs have no measured step in common: A has ${describeSpan(a)}, and B has ${describeSpan(b)}. Compare runs whose steps overlap.`;
  }
}

function describeFirst(first: FirstDifference, { a, b }: Comparison): string {
  const { step, lastAgreed, rank, figure } = first;
  const values = figure
    ? `the ${describeValues(first as StepDifference)}`
    : "the layers' ranges differ, though the loss and the gradient norm do not";
  const from = (lastAgreed ?? -1) + 1;
  const resumed = [a, b].flatMap(({ resumes }, index) =>
    resumes.includes(step) ? `${"AB"[index]}` : [],
  );
  return [
    `At step ${step}${rank === undefined ? "" : ` on rank ${rank}`}, ${values}.`,
    resumed.length > 0 && `That is the first step after the resume of ${resumed.join(" and ")}.`,
    figure &&
      from < step &&
      (lastAgreed === undefined
        ? resumed.length === 0 &&
          "No earlier step is in both records, so they may have parted before."
        : `The last step before it that both recorded is ${lastAgreed}, so they may have parted from step ${from} on.`),
  ]
    .filter(Boolean)
    .join(" ");
}

/** With as many digits as it takes to tell the two apart. */
function describeValues({ figure, a, b }: StepDifference): string {
  let digits = 5;
  while (digits < 17 && a.toPrecision(digits) === b.toPrecision(digits)) digits++;
  const shown = (it: number) =>
    Number.isFinite(it) ? String(Number(it.toPrecision(digits))) : formatNumber(it);
  return `${FIGURES[figure]} is ${shown(a)} in A and ${shown(b)} in B`;
}

function describeLayer(first: FirstDifference, comparison: Comparison) {
  const { firstLayer: layer, compared, differences } = comparison;
  const rate = differences.find(({ name }) => name === "learning rate");
  if (rate && first.module === undefined && (rate.step ?? compared.first) === first.step - 1) {
    return `The update before it had a learning rate of ${rate.a} in A and ${rate.b} in B.`;
  }
  if (layer?.step === first.step) return `On that step, ${describePlace(layer)}.`;
  const later = layer
    ? `The next step that both audited is ${layer.step}, where ${describePlace(layer)}. That may be only a consequence.`
    : compared.audits > 0
      ? "The layers' ranges show no difference on the nearest steps that both audited."
      : "The runs have no audited step in common.";
  return first.module === undefined
    ? `The layer in which it began is not known. ${later} To find the layer, run both again with --profile-at ${first.step}.`
    : `A setting of ${first.module ? named(first.module) : "the model"} changed at that time, as listed below. ${later}`;
}

/** A layer of an `nn.Sequential` has a number for a name, which would read as a count. */
const named = (module: string) => (/^\d+$/.test(module) ? `layer ${module}` : module);

function describePlace(layer: LayerDifference): string {
  const name = layer.module ? named(layer.module) : "the model itself";
  const others = layer.count > 1 ? ` and ${counted(layer.count - 1, "more layer")}` : "";
  switch (layer.in) {
    case "input":
      return layer.shapes
        ? `the model's input has the shape [${layer.shapes[0].join(", ")}] in A and [${layer.shapes[1].join(", ")}] in B, so the batch is of another size, or is split or padded in another way`
        : "the model's inputs differ, so look at the data and its order";
    case "optimizer":
      return `the optimizer's state for ${name}${others} differs before the forward pass, so look at the earlier updates and the optimizer's settings`;
    case "weights":
      return `the weights of ${name}${others} differ before the forward pass`;
    case "before":
      return `the first difference is in the input of ${name}, so it arises in the code before that layer`;
    case "output":
      return layer.hasIndexInputs
        ? `the first layer whose output differs is ${name}. It takes indices, whose range says little, so the batch may differ`
        : `the first layer whose output differs is ${name}, though its inputs and weights have the same ranges`;
    case "gradient":
      return `every output has the same range, and the gradients of ${name}${others} differ, so look at the loss, at backward and at any clipping`;
    case "state":
      return `only the buffers of ${name}${others} differ`;
  }
}

function describeSize({ divergence, tolerance, largest, firstDifference }: Comparison): string {
  const percent = (share: number) => `${Number((100 * share).toPrecision(2))}%`;
  const dtype = shortDtype(tolerance.dtype).replace("float8", "fp8").replace("tfloat", "tf");
  const limits = `rounding in ${dtype} is taken to explain (${percent(tolerance.loss)} of the loss, ${formatShare(tolerance.gradNorm)} of the gradient norm)`;
  if (!divergence) {
    return `The losses differ by at most ${percent(largest.loss)} and the gradient norms by ${percent(largest.gradNorm)}, which ${limits}.`;
  }
  return divergence.step === firstDifference?.step
    ? `At step ${divergence.step}, the difference is already more than ${limits}.`
    : `At step ${divergence.step} the ${describeValues(divergence)}, which is the first difference beyond what ${limits}.`;
}

export function describeSpan({ steps, first, last }: RunSummary): string {
  if (first === undefined || last === undefined) return "no step";
  const span = first === last ? `step ${first}` : `steps ${first} to ${last}`;
  return steps > last - first ? span : `${steps.toLocaleString("en-US")} of ${span}`;
}

function describeCoverage({ a, b, compared, verdict }: Comparison): string[] {
  const { first, last, steps } = compared;
  const unnumbered = [a, b].flatMap(({ resumes }, index) =>
    resumes.includes(null)
      ? `${"AB"[index]} loaded a state whose step is not known, so its steps count from 0 and may not line up.`
      : [],
  );
  if (first === undefined || last === undefined) return unnumbered;
  const missing = last - first + 1 - steps;
  const sentences = [
    (a.first !== b.first || a.last !== b.last) &&
      `The runs cover different steps: A has ${describeSpan(a)}, and B has ${describeSpan(b)}. Only steps ${first} to ${last} were compared.`,
    a.first === b.first && first > 0 && `Neither record has the steps before ${first}.`,
    missing > 0 &&
      `Of steps ${first} to ${last}, ${missing.toLocaleString("en-US")} are missing from one record or both, as when a long record is thinned.`,
    verdict === "identical-where-compared" &&
      compared.ranks > 1 &&
      "Ranks above 0 may record only some of their steps.",
  ];
  return [...sentences.filter((it) => typeof it === "string"), ...unnumbered];
}

/** When a difference began: "from the start", "step 20", "steps 17 to 32". */
export function describeOnset({ step, since = step }: Difference): string {
  if (step === undefined) return "the start";
  return since === step ? `step ${step}` : `between steps ${since} and ${step}`;
}
