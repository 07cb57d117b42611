// Everything that the Check page shows, as plain data.
import { Failure } from "../failure";
import { type ExponentHistogram, exponentHistogram } from "../numeric/histogram";
import type { Kernels } from "../numeric/kernels";
import { byteLength, type Progress, stage, type Tensor } from "../numeric/tensor";
import { checkTensor, type TensorCheck } from "./check";
import type { Recipe } from "./recipe";
import { healthOf } from "./verdict";

export interface TensorReport extends Pick<TensorCheck, "name" | "dtype" | "shape"> {
  outcome:
    | { kind: "checked"; check: TensorCheck; histogram: ExponentHistogram }
    | { kind: "refused"; code: string; message: string };
}

/** The share of a tensor's time that the histogram takes, roughly. */
const HISTOGRAM_SHARE = 0.15;

/** A tensor that cannot be checked gives its reason, and does not stop the others. */
export function reportOn(
  kernels: Kernels,
  tensors: readonly Tensor[],
  recipesFor: (tensor: Tensor) => readonly Recipe[],
  progress: Progress,
): TensorReport[] {
  const total = tensors.reduce((sum, tensor) => sum + byteLength(tensor), 0) || 1;
  let done = 0;
  return tensors.map((tensor) => {
    const own = stage(progress, done / total, (done + byteLength(tensor)) / total);
    done += byteLength(tensor);
    const { name, dtype, shape } = tensor;
    return {
      name,
      dtype: dtype.name,
      shape,
      outcome: outcomeOf(kernels, tensor, recipesFor(tensor), own),
    };
  });
}

function outcomeOf(
  kernels: Kernels,
  tensor: Tensor,
  recipes: readonly Recipe[],
  progress: Progress,
): TensorReport["outcome"] {
  try {
    const check = checkTensor(kernels, tensor, recipes, stage(progress, 0, 1 - HISTOGRAM_SHARE));
    const histogram = exponentHistogram(kernels, tensor, stage(progress, 1 - HISTOGRAM_SHARE, 1));
    return { kind: "checked", check, histogram };
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    return { kind: "refused", code: error.code, message: error.message };
  }
}

/** A layer's output computed again in float32, after it overflowed its own dtype. */
const RECOMPUTED_OUTPUT = "output.fp32";

/** A live layer's tensors in the order that a step makes them. Equals keep their order. */
export function inStepOrder<Named extends { name: string }>(tensors: readonly Named[]): Named[] {
  const place = ({ name }: Named) => {
    const isOutput = /^output(\.|$)/.test(name);
    if (name.endsWith(".grad")) return isOutput ? 3 : 4;
    if (/^input(\.|$)/.test(name)) return 0;
    return isOutput ? 2 : 1;
  };
  return tensors.toSorted((a, b) => place(a) - place(b));
}

/** The tensor to look at first. Of equally troubled ones the earliest wins, as the likely cause. */
export function mostTroubled<Report extends TensorReport>(
  reports: readonly Report[],
): Report | undefined {
  return reports.toSorted((a, b) => trouble(b) - trouble(a))[0];
}

/** The whole part is the kind of trouble, and the fraction how much of it there is. */
function trouble({ name, outcome }: TensorReport): number {
  if (outcome.kind === "refused") return outcome.code === "no-finite-values" ? 3 : -1;
  const { statistics } = outcome.check;
  // Four bits hurt every tensor, and delayed scaling clips on any step that sets a record.
  const results = outcome.check.results.filter(({ recipe }) =>
    /^(cast|tensorwise|rowwise):/.test(recipe),
  );
  if (name === RECOMPUTED_OUTPUT) return 5;
  if (statistics.nan + statistics.inf > 0) return 4;
  if (results.some((result) => healthOf(result) === "overflows")) return 2;
  return Math.max(...results.map(({ sqnrDb, underflow }) => underflow + 10 ** (-sqnrDb / 20))) / 2;
}
