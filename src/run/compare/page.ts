// What the Compare Runs page shows. Its size does not grow with the length of the runs.
import type { Chart, Mark } from "../dashboard";
import { Series } from "../series";
import { type Comparison, compareRuns, type Pair } from "./compare";
import { ABSENT, type Steps } from "./full-record";
import type { Side } from "./side";
import { forSharedSteps } from "./steps";

/** About one for every two pixels of a chart. */
const BUCKETS = 600;

export interface ComparedRuns {
  comparison: Comparison;
  charts: Chart[];
  marks: Mark[];
}

export type ToComparePage =
  { phase: "reading" } | { phase: "failed"; message: string } | ({ phase: "done" } & ComparedRuns);

export type FromComparePage = { type: "ready" | "again" | "swap" };

export function comparedRuns(a: Side, b: Side): ComparedRuns {
  const { comparison, shown } = compareRuns(a, b);
  const step = comparison.firstDifference?.step;
  const marks: Mark[] = step === undefined ? [] : [{ kind: "finding", first: step, last: step }];
  return { comparison, charts: chartsOf(shown, step !== undefined), marks };
}

/** Of the first optimizer. */
function chartsOf(pair: Pair, differs: boolean): Chart[] {
  const [a, b] = [pair.a, pair.b].map(({ record }) => record.optimizers.get(0));
  const isClipped = [a, b].every((it) => it?.unclippedGradNorm.some((norm) => norm !== ABSENT));
  const unclipped = [pair.a, pair.b].some(({ record }) => record.isPartlyClipped)
    ? "Gradient norm of the clipped part"
    : "Gradient norm, unclipped";
  const both = (figure: keyof Steps) =>
    [a, b].map((steps) => {
      const series = new Series();
      steps?.[figure].forEach((value, row) => {
        if (value !== ABSENT) series.add(steps.step[row] as number, value);
      });
      return series;
    });
  const gap = new Series();
  if (a && b && differs) {
    forSharedSteps(a, b, (i, j) => {
      const [x, y] = [a.loss[i] as number, b.loss[j] as number];
      if (x !== ABSENT && y !== ABSENT) gap.add(a.step[i] as number, y - x);
    });
  }
  const chart = (metric: Chart["metric"], title: string, all: Series[]): Chart[] => {
    const lines = all.map((series, index) => ({
      ...series.thinned(BUCKETS),
      optimizer: index,
      label: "AB"[index],
      latest: series.latest,
      undone: [],
    }));
    return all.some(({ latest }) => latest !== undefined) ? [{ metric, title, lines }] : [];
  };
  return [
    ...chart("loss", "Loss", both("loss")),
    ...chart("loss", "Loss of B minus loss of A", [gap]),
    ...(isClipped
      ? chart("gradNorm", unclipped, both("unclippedGradNorm"))
      : chart("gradNorm", "Gradient norm", both("gradNorm"))),
  ];
}
