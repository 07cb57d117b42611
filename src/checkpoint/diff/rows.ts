// One row of a comparison, from the entries that A and B have under one name.
import type { Kernels } from "../../numeric/kernels";
import { statistics } from "../../numeric/statistics";
import { byteLength, type Progress, type Tensor } from "../../numeric/tensor";
import { nonFiniteSeverity } from "../audit/non-finite";
import { roleOf } from "../roles";
import { readView } from "../views/strided";
import { haveSameBytes } from "./bytes";
import { type Comparison, compareTensors } from "./compare";
import { type Entry, noScale } from "./entries";

export interface Side {
  /** These three are of the tensor as it is stored, but for a packed weight's true shape. */
  name: string;
  dtype: string;
  shape: readonly number[];
  /** The scales and the like of a quantized weight, which have no rows of their own. */
  parts?: string[];
  /** Only if it holds any, other than a mask's. The severity is the audit's. */
  nonFinite?: { nan: number; inf: number; severity: "error" | "info" };
}

export interface TensorDiff extends Partial<Omit<Comparison, "status" | "nonFinite">> {
  name: string;
  /** "removed" is only in A, and "added" only in B. So are "tied" and "constant", harmlessly. */
  status:
    | Comparison["status"]
    | "removed"
    | "added"
    | "tied"
    | "constant"
    | "shape-changed"
    | "not-compared";
  a?: Side;
  b?: Side;
  /** With "not-compared": the end of "Not compared, because …". */
  reason?: string;
  /** With "tied": the name under which the other checkpoint has these values. */
  tiedTo?: string;
  /** A quantized weight was compared by its real values. */
  scaled?: true;
  /** The quantizer stored it transposed, and it was compared so. */
  transposed?: true;
  /** A weight that is the same, while others were trained. */
  neverMoved?: true;
}

/** No quantizer leaves this much error: codes were taken for values, or rows for columns. */
const UNRELATED_ERROR = 0.7;

export function compareEntries(
  kernels: Kernels,
  a: Entry,
  b: Entry,
  progress: Progress,
): TensorDiff {
  const { nonFinite, ...outcome } = outcomeOf(kernels, a, b, progress);
  const sideA = sideOf(kernels, a, nonFinite === false ? {} : undefined);
  const isAlike = nonFinite === false || outcome.status === "same";
  return { name: a.name, a: sideA, b: sideOf(kernels, b, isAlike ? sideA : undefined), ...outcome };
}

type Outcome = Omit<TensorDiff, "name"> & Pick<Comparison, "nonFinite">;

function outcomeOf(kernels: Kernels, a: Entry, b: Entry, progress: Progress): Outcome {
  const [x, y] = [a.values, b.values];
  const isQuantized = Boolean(a.parts || b.parts);
  const hasOneShape = (x ?? a.stored).shape.join() === (y ?? b.stored).shape.join();
  if (!hasOneShape && !isQuantized) return { status: "shape-changed" };
  if (!x || !y) {
    if (areStoredAlike(a, b)) return { status: "same", changed: 0 };
    return { status: "not-compared", reason: a.obstacle ?? b.obstacle };
  }

  const direct = hasOneShape ? compareTensors(kernels, x, y, progress) : undefined;
  const isUnrelated = !direct || direct.relativeError > UNRELATED_ERROR;
  if (direct && !isQuantized) {
    // fp8 with no scale in sight is a plain cast if it is near the other, and otherwise codes.
    const [narrow, ...others] = [x, y].filter(({ dtype }) => isNarrowFloat(dtype));
    const isCodes =
      narrow && others.length === 0 && isUnrelated && !explainsLoss(direct, y, narrow);
    return isCodes ? { status: "not-compared", reason: noScale(narrow) } : direct;
  }

  // Quantizers swap a transformers Conv1D for a linear layer, whose weight lies the other way.
  const mayBeTurned = !(a.parts && b.parts) && x.shape.toReversed().join() === y.shape.join();
  if (isUnrelated && mayBeTurned && x.shape.length === 2) {
    const [p, q] = a.parts ? [x, transposed(y)] : [transposed(x), y];
    const turned = compareTensors(kernels, p, q);
    if (turned.relativeError < UNRELATED_ERROR)
      return { ...turned, scaled: true, transposed: true };
  }
  if (direct) return { ...direct, scaled: true };
  if (x.shape.length === y.shape.length) return { status: "shape-changed" };
  return { status: "not-compared", reason: "the quantizer stores it in another shape" };
}

const isNarrowFloat = ({ kind, bits }: Tensor["dtype"]) => kind === "float" && bits <= 8;

/** A cast that flushes most values to zero is far from its source too, and still a cast. */
const explainsLoss = ({ status }: Comparison, b: Tensor, narrow: Tensor) =>
  status === "rounded" && b === narrow;

/** Equal codes and scales are equal values, whatever they mean. */
function areStoredAlike(a: Entry, b: Entry): boolean {
  const left = [a.stored, ...(a.parts ?? [])];
  const right = [b.stored, ...(b.parts ?? [])];
  return (
    left.length === right.length &&
    left.every((x, index) => {
      const y = right[index];
      const isAlike = y?.dtype === x.dtype && y.shape.join() === x.shape.join();
      return isAlike && !x.absent && !y.absent && haveSameBytes(x, y);
    })
  );
}

function transposed(tensor: Tensor): Tensor {
  const shape = tensor.shape.toReversed();
  const view = { shape, strides: [1, shape[0] ?? 1], offset: 0, itemBytes: tensor.dtype.bits / 8 };
  return { ...tensor, shape, readInto: readView({ ...tensor, size: byteLength(tensor) }, view) };
}

/** Reads the values for NaN and Inf, unless they are `known` already. */
export function sideOf(kernels: Kernels, entry: Entry, known?: Pick<Side, "nonFinite">): Side {
  const { stored, values, parts } = entry;
  const side: Side = {
    name: stored.name,
    dtype: stored.dtype.name,
    shape: (values ?? stored).shape,
  };
  if (parts?.length) side.parts = parts.map(({ name }) => name);
  const { nonFinite } = known ?? { nonFinite: nonFiniteIn(kernels, entry) };
  return nonFinite ? { ...side, nonFinite } : side;
}

/** Of a weight that cannot be unpacked, only the scales can be judged. */
function nonFiniteIn(kernels: Kernels, { name, values, parts = [] }: Entry): Side["nonFinite"] {
  const readable = values ? [values] : parts.filter(({ absent }) => !absent);
  for (const tensor of readable.filter(({ dtype }) => dtype.kind !== "integer")) {
    const measured = statistics(kernels, tensor, () => {});
    const { nan, inf } = measured;
    if (nan + inf === 0) continue;
    const role = roleOf({ name, shape: tensor.shape });
    const severity = nonFiniteSeverity(
      { kernels },
      { ...tensor, name, role, statistics: measured },
    );
    if (severity) return { nan, inf, severity };
  }
  return undefined;
}
