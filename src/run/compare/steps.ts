// Where two ranks' losses and gradient norms first differ, and where they differ beyond rounding.
import { ABSENT, FIGURES, type Figure, type FullRecord, type Steps } from "./full-record";

/** The relative differences that rounding in `dtype` may explain. */
export interface Tolerance {
  dtype: string;
  loss: number;
  gradNorm: number;
}

/** Rules of thumb, coarsest first. A loss is a mean, and so is steadier than a norm. */
export const TOLERANCES: readonly Tolerance[] = [
  { dtype: "float8", loss: 0.03, gradNorm: 0.25 },
  { dtype: "bfloat16", loss: 0.01, gradNorm: 0.05 },
  { dtype: "float16", loss: 0.002, gradNorm: 0.01 },
  { dtype: "tfloat32", loss: 0.002, gradNorm: 0.01 },
  { dtype: "float32", loss: 1e-5, gradNorm: 1e-4 },
];

/** A figure near zero is held to its recent size, which fades by this factor on each step. */
const FADING = 0.9;

/** The probe may measure the norm after a clip, or work it out. The norm before it is exact. */
const CLIP_SLACK = 0.01;

export interface StepDifference {
  step: number;
  figure: Figure;
  a: number;
  b: number;
}

export interface StepComparison {
  /** Steps on which both have some figure. */
  compared: number;
  first?: number;
  last?: number;
  firstDifference?: StepDifference;
  /** The last step that was compared before that. */
  lastAgreed?: number;
  divergence?: StepDifference;
  /** The largest relative differences. */
  largest: { loss: number; gradNorm: number };
  learningRate?: { step: number; a: number; b: number };
}

export function compareSteps(a: FullRecord, b: FullRecord, tolerance: Tolerance): StepComparison {
  const each = [...a.optimizers].flatMap(([optimizer, steps]) => {
    const other = b.optimizers.get(optimizer);
    return other ? compareOptimizer(steps, other, tolerance) : [];
  });
  const widest = each.toSorted((x, y) => y.compared - x.compared)[0];
  const leading = earliest(each, (it) => it.firstDifference?.step);
  return {
    compared: widest?.compared ?? 0,
    first: widest?.first,
    last: widest?.last,
    firstDifference: leading?.firstDifference,
    lastAgreed: leading?.lastAgreed,
    divergence: earliest(each, (it) => it.divergence?.step)?.divergence,
    largest: {
      loss: Math.max(0, ...each.map((it) => it.largest.loss)),
      gradNorm: Math.max(0, ...each.map((it) => it.largest.gradNorm)),
    },
    learningRate: earliest(each, (it) => it.learningRate?.step)?.learningRate,
  };
}

/** The first of the items with the lowest step. Undefined if none has a step. */
export function earliest<T>(items: readonly T[], stepOf: (item: T) => number | undefined) {
  return items
    .filter((it) => stepOf(it) !== undefined)
    .sort((x, y) => (stepOf(x) as number) - (stepOf(y) as number))[0];
}

/** Calls `visit` with the two rows of each step that both have. */
export function forSharedSteps(a: Steps, b: Steps, visit: (inA: number, inB: number) => void) {
  for (let [i, j] = [0, 0]; i < a.step.length && j < b.step.length; ) {
    const ahead = (a.step[i] as number) - (b.step[j] as number);
    if (ahead === 0) visit(i, j);
    if (ahead <= 0) i++;
    if (ahead >= 0) j++;
  }
}

function compareOptimizer(a: Steps, b: Steps, tolerance: Tolerance): StepComparison {
  const found: StepComparison = { compared: 0, largest: { loss: 0, gradNorm: 0 } };
  const columns = FIGURES.map((figure) => ({ figure, ofA: a[figure], ofB: b[figure], size: 0 }));
  forSharedSteps(a, b, (i, j) => {
    const step = a.step[i] as number;
    let isCompared = false;
    for (const column of columns) {
      const { figure } = column;
      const x = column.ofA[i] as number;
      const y = column.ofB[j] as number;
      if (x === ABSENT || y === ABSENT) continue;
      // Equal loss scales alone show nothing, and unequal ones need not change the training.
      const isScale = figure === "lossScale";
      isCompared ||= !isScale;
      const size = Math.max(Math.abs(x), Math.abs(y));
      if (Number.isFinite(size)) column.size = Math.max(size, column.size * FADING);
      if (x === y || (Number.isNaN(x) && Number.isNaN(y))) continue;
      const isClipped = a.unclippedGradNorm[i] !== ABSENT && b.unclippedGradNorm[j] !== ABSENT;
      if (figure === "gradNorm" && isClipped && Math.abs(x - y) < CLIP_SLACK * size) continue;

      if (!found.firstDifference) {
        found.firstDifference = { step, figure, a: x, b: y };
        found.lastAgreed = found.last;
      }
      if (isScale || !(Number.isFinite(x) || Number.isFinite(y))) continue;
      const kind = figure === "loss" ? "loss" : "gradNorm";
      const relative = Number.isFinite(size) ? Math.abs(x - y) / column.size : Infinity;
      found.largest[kind] = Math.max(found.largest[kind], relative);
      if (relative > tolerance[kind]) found.divergence ??= { step, figure, a: x, b: y };
    }
    const x = a.learningRate[i] as number;
    const y = b.learningRate[j] as number;
    if (x !== y && x !== ABSENT && y !== ABSENT) found.learningRate ??= { step, a: x, b: y };
    if (!isCompared) return;
    found.compared++;
    found.first ??= step;
    found.last = step;
  });
  return found;
}
