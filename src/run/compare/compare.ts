// Where two runs part, from their records.
import { firstLayerDifference, type LayerDifference, sharedAudits } from "./layers";
import { linedUp } from "./line-up";
import {
  classDifferences,
  describeOtherModel,
  dtypeDifferences,
  sourceDifferences,
  toleranceOf,
} from "./makeup";
import { type Difference, settingDifferences } from "./settings";
import type { Lane, Side } from "./side";
import {
  compareSteps,
  earliest,
  type StepComparison,
  type StepDifference,
  TOLERANCES,
  type Tolerance,
} from "./steps";

export type Verdict =
  | "identical"
  | "identical-where-compared"
  | "within-rounding"
  | "diverged"
  | "different-models"
  | "not-compared";

export interface FirstDifference extends Partial<Omit<StepDifference, "step">> {
  step: number;
  /** The layer in which it began, where that is known. */
  module?: string;
  /** The last step that was compared before it. The steps in between may differ too. */
  lastAgreed?: number;
  /** In a job of several ranks. */
  rank?: number;
}

export interface RunSummary {
  title: string;
  /** Those in the record. */
  steps: number;
  first?: number;
  last?: number;
  /** The steps at which it went on from a loaded state. Null where the step is not known. */
  resumes: (number | null)[];
}

export interface Comparison {
  verdict: Verdict;
  firstDifference: FirstDifference | null;
  /** The first figure that differs by more than `tolerance`. */
  divergence: StepDifference | null;
  /** On the audit nearest to the first difference. On a later step, it may be only a consequence. */
  firstLayer: LayerDifference | null;
  tolerance: Tolerance;
  largest: StepComparison["largest"];
  compared: { steps: number; first?: number; last?: number; audits: number; ranks: number };
  a: RunSummary;
  b: RunSummary;
  /** How the models differ, if they do. */
  otherModel?: string;
  differences: Difference[];
  /** What could not be compared. */
  caveats: string[];
}

export interface Pair {
  a: Lane;
  b: Lane;
}

const FLOAT32 = TOLERANCES.at(-1) as Tolerance;

/** `shown` is the rank that differs first, or else the lowest. */
export function compareRuns(a: Side, b: Side): { comparison: Comparison; shown: Pair } {
  const { pairs, unpaired } = pairsOf(linedUp(a, b), linedUp(b, a));
  const lowest = pairs[0] as Pair;
  const known = toleranceOf(lowest.a, lowest.b);
  const tolerance = known ?? FLOAT32;
  const ranks = pairs.map((it) => ({
    ...it,
    ...compareSteps(it.a.record, it.b.record, tolerance),
  }));
  // All ranks share the gradient norm, so the one whose own loss differs is nearer to the cause.
  const order = ({ firstDifference: it }: StepComparison) =>
    it && it.step + (it.figure === "loss" ? 0 : 0.5);
  const shown = earliest(ranks, order) ?? (ranks[0] as (typeof ranks)[number]);

  const otherModel = describeOtherModel(lowest.a, lowest.b);
  const differences = differencesOf(lowest, ranks[0] as StepComparison);
  const step = shown.firstDifference?.step ?? Infinity;
  const firstLayer = firstLayerDifference(shown.a.record, shown.b.record, step);
  const firstDifference = firstDifferenceOf(shown, firstLayer, differences);
  if (firstDifference && pairs.length > 1) firstDifference.rank = shown.a.latest.rank;
  const divergence = earliest(ranks, (it) => it.divergence?.step)?.divergence ?? null;

  const isWhole =
    !unpaired &&
    a.problems.length + b.problems.length === 0 &&
    ranks.every((it) => [it.a, it.b].every((lane) => spanOf(lane) === it.compared)) &&
    shown.a.record.optimizers.size === shown.b.record.optimizers.size;
  const verdicts: [unknown, Verdict][] = [
    [shown.compared === 0, "not-compared"],
    [otherModel, "different-models"],
    [divergence, "diverged"],
    [firstDifference, "within-rounding"],
    [!isWhole, "identical-where-compared"],
  ];
  const comparison: Comparison = {
    verdict: verdicts.find(([holds]) => holds)?.[1] ?? "identical",
    firstDifference: firstDifference ?? null,
    divergence,
    firstLayer: firstLayer ?? null,
    tolerance,
    largest: {
      loss: ranks.reduce((most, it) => Math.max(most, it.largest.loss), 0),
      gradNorm: ranks.reduce((most, it) => Math.max(most, it.largest.gradNorm), 0),
    },
    compared: {
      steps: shown.compared,
      first: shown.first,
      last: shown.last,
      audits: sharedAudits(shown.a.record, shown.b.record).length,
      ranks: pairs.length,
    },
    a: summaryOf(a.title, shown.a),
    b: summaryOf(b.title, shown.b),
    otherModel,
    differences,
    caveats: [
      unpaired,
      shown.compared > 0 &&
        shown.a.record.optimizers.size !== shown.b.record.optimizers.size &&
        "The runs have different numbers of optimizers. Only those that both have were compared.",
      !known &&
        firstDifference &&
        "The dtypes were not recorded, so rounding is judged as if both ran in fp32.",
      ...[lowest.a, lowest.b].map(
        ({ record }, index) =>
          record.settings.length === 0 &&
          `The record of ${"AB"[index]} has no library versions, flags or layer settings, so those were not compared.`,
      ),
      ...[lowest.a, lowest.b].map(
        ({ linedUpAt: at }, index) =>
          at &&
          `${"AB"[index]} loaded a state whose step is not known, such as weights without the optimizer's state. Its steps are counted from ${at}, where ${"BA"[index]} has exactly its first loss and gradient norm.`,
      ),
      ...a.problems,
      ...b.problems,
    ].filter((it) => typeof it === "string"),
  };
  return { comparison, shown };
}

/** A rank's loss is that of its own share of the batch, so ranks pair only in jobs of one size. */
function pairsOf(a: Side, b: Side): { pairs: Pair[]; unpaired?: string } {
  const pairs = [...a.lanes].flatMap(([key, lane]) => {
    const other = b.lanes.get(key);
    return other ? { a: lane, b: other } : [];
  });
  const [first, second] = [a, b].map(({ lanes }) => [...lanes.values()][0]) as [Lane, Lane];
  const sizes = [first, second].map(({ latest }) => latest.worldSize);
  if (sizes[0] !== sizes[1] || pairs.length === 0) {
    const why =
      sizes[0] === sizes[1]
        ? "The records are of different ranks"
        : `A has a world size of ${sizes[0]} and B of ${sizes[1]}`;
    const unpaired = `${why}, so only the first rank of each was compared. A rank's loss is that of its own share of the batch.`;
    return { pairs: [{ a: first, b: second }], unpaired };
  }
  const ranks = Math.max(a.lanes.size, b.lanes.size, sizes[0] ?? 1);
  if (pairs.length >= ranks) return { pairs };
  return { pairs, unpaired: `Only ${pairs.length} of ${ranks} ranks are in both records.` };
}

function differencesOf({ a, b }: Pair, steps: StepComparison): Difference[] {
  const { first = 0, last = Infinity, learningRate: rate } = steps;
  const settings = settingDifferences(a, b, first, last);
  // The steps have it more exactly than the settings do.
  const rates: Difference[] = rate
    ? [
        {
          kind: "flag",
          name: "learning rate",
          a: `${rate.a}`,
          b: `${rate.b}`,
          step: rate.step === first ? undefined : rate.step,
        },
      ]
    : [];
  return [
    ...settings.filter(({ kind }) => kind === "layer"),
    ...dtypeDifferences(a, b),
    ...rates,
    ...settings.filter(({ kind, name }) => kind !== "layer" && !(rate && name === "optimizer: lr")),
    ...classDifferences(a, b),
    ...sourceDifferences(a, b),
  ];
}

function firstDifferenceOf(
  { firstDifference, lastAgreed }: StepComparison,
  layer: LayerDifference | undefined,
  differences: Difference[],
): FirstDifference | undefined {
  // The ranges can differ while the loss and the norm still round to the same.
  const isEarlier = layer && layer.step < (firstDifference?.step ?? Infinity);
  const found = isEarlier
    ? { step: layer.step }
    : firstDifference && { ...firstDifference, lastAgreed };
  if (!found) return undefined;
  if (layer?.step === found.step) {
    // Another optimizer setting moves many weights, though only one layer's range may show it.
    const isByUpdate =
      (layer.in === "weights" || layer.in === "optimizer") &&
      differences.some(
        ({ name, step = -Infinity, since = step }) =>
          since < found.step && (name === "learning rate" || name.startsWith("optimizer")),
      );
    const isAlone = layer.count === 1 && layer.in !== "input" && !isByUpdate;
    const isOrigin = layer.in === "output" || isAlone;
    return { ...found, module: isOrigin ? layer.module : undefined };
  }
  const changes = differences.filter(
    ({ step, since = step }) =>
      step !== undefined && (since as number) <= found.step && found.step <= step,
  );
  const modules = new Set(changes.map(({ module }) => module));
  return { ...found, module: modules.size === 1 ? changes[0]?.module : undefined };
}

/** How many steps it has made from step 0, recorded or not. */
function spanOf({ record, latest }: Lane): number {
  return Math.max((record.optimizers.get(0)?.step.at(-1) ?? -1) + 1, latest.end?.steps ?? 0);
}

function summaryOf(title: string, { record, attempts, linedUpAt }: Lane): RunSummary {
  const steps = record.optimizers.get(0)?.step ?? [];
  const resumes = attempts.flatMap(({ restores }) =>
    restores.map(({ step }) => step ?? linedUpAt ?? null),
  );
  return { title, steps: steps.length, first: steps[0], last: steps.at(-1), resumes };
}
