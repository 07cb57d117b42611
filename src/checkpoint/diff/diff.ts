import type { Kernels } from "../../numeric/kernels";
import { byteLength, type Progress, stage, type Tensor } from "../../numeric/tensor";
import { chunksOf } from "../../numeric/values";
import { counted, formatShare, shortDtype } from "../../protocol/format";
import { naming } from "../audit/finding";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import { sortedByName } from "../order";
import { roleOf } from "../roles";
import { dequantized, fits, pairScales } from "../scales";
import { type Comparison, compareTensors } from "./compare";
import { Grid } from "./grid";
import { matchNames } from "./match";

interface Side {
  name: string;
  dtype: string;
  shape: readonly number[];
}

export interface TensorDiff extends Partial<Omit<Comparison, "status">> {
  name: string;
  /** "removed" is only in A, and "added" only in B. "not-compared" has no values in one of them. */
  status: Comparison["status"] | "removed" | "added" | "shape-changed" | "not-compared";
  a?: Side;
  b?: Side;
  /** A quantized weight was compared by its real values. */
  scaled?: true;
  /** A weight that is the same, while others were trained. */
  neverMoved?: true;
}

export interface DiffSummary {
  /** B is exactly A rounded to this dtype: every tensor that they share, and every value. */
  roundedTo?: string;
  /** What the diff comes to, a sentence each. */
  verdicts: string[];
}

export function diffCheckpoints(
  kernels: Kernels,
  a: Checkpoint,
  b: Checkpoint,
  progress: Progress,
) {
  const pairs = matchNames(a.tensors, b.tensors);
  const [scalesA, scalesB] = [pairScales(a), pairScales(b)];
  const real = (tensor: StoredTensor, scales: typeof scalesA): Tensor | undefined => {
    const pair = scales.get(tensor.name);
    return pair && fits(pair) ? dequantized(kernels, pair) : undefined;
  };
  const total = a.tensors.reduce((sum, tensor) => sum + byteLength(tensor), 1);
  let done = 0;

  const rows = a.tensors.map((before): TensorDiff => {
    const after = pairs.get(before);
    const report = stage(progress, done / total, (done + byteLength(before)) / total);
    done += byteLength(before);
    const row = { name: before.name, a: sideOf(before), b: after && sideOf(after) };
    if (!after) return { ...row, status: "removed" };
    const [realA, realB] = [real(before, scalesA), real(after, scalesB)];
    // If both are quantized alike, codes and scales are compared apart, which is exact.
    const scaled = before.dtype !== after.dtype && (realA ?? realB) ? true : undefined;
    const [x, y] = scaled ? [realA ?? before, realB ?? after] : [before, after];
    if (x.shape.join() !== y.shape.join()) return { ...row, status: "shape-changed" };
    if (before.absent || after.absent) return { ...row, status: "not-compared" };
    return { ...row, scaled, ...compareTensors(kernels, x, y, report) };
  });

  const isWeight = (index: number) => {
    const tensor = a.tensors[index] as StoredTensor;
    return (
      tensor.dtype.kind === "float" &&
      byteLength(tensor) > 0 &&
      ["weight", "master"].includes(roleOf(tensor))
    );
  };
  if (rows.some(({ status }, index) => status === "changed" && isWeight(index))) {
    rows.forEach((row, index) => {
      if (row.status !== "same" || !isWeight(index)) return;
      if (!isMask(kernels, a.tensors[index] as StoredTensor)) row.neverMoved = true;
    });
  }
  const moved = rows.filter((row, index) => row.status === "changed" && isWeight(index));
  const rounding = roundingOf(kernels, rows, a.tensors);
  const matched = new Set(pairs.values());
  const added = b.tensors
    .filter((it) => !matched.has(it))
    .map((it): TensorDiff => ({ name: it.name, status: "added", b: sideOf(it) }));
  const tensors = sortedByName(rows.concat(added), ({ name }) => name);
  const summary: DiffSummary = {
    roundedTo: rounding?.kept === 0 ? rounding.dtype : undefined,
    verdicts: [...verdictsOn(tensors, rounding), ...describeMovement(moved)],
  };
  return { tensors, summary };
}

const sideOf = ({ name, dtype, shape }: StoredTensor): Side => ({ name, dtype: dtype.name, shape });

/** Masks go by many names, but nothing that is learned holds -Inf. */
function isMask(kernels: Kernels, tensor: Tensor): boolean {
  if (tensor.name.endsWith("weight")) return false;
  for (const { values } of chunksOf(kernels, tensor)) if (values.includes(-Infinity)) return true;
  return false;
}

/** The dtype whose rounding explains every difference, and how many floats were left unrounded. */
function roundingOf(kernels: Kernels, rows: TensorDiff[], tensors: Tensor[]) {
  if (rows.some(({ status }) => ["changed", "shape-changed", "not-compared"].includes(status)))
    return undefined;
  const [dtype, ...others] = new Set(rows.flatMap((row) => row.roundedTo ?? []));
  const grid = dtype !== undefined && others.length === 0 && Grid.of({ name: dtype });
  if (!grid) return undefined;
  const isOnGrid = (tensor: Tensor) => {
    for (const { values } of chunksOf(kernels, tensor))
      if (!values.every((it) => grid.roundsTo(it, it))) return false;
    return true;
  };
  const kept = tensors.filter(
    (tensor, index) =>
      rows[index]?.changed === 0 && tensor.dtype.kind === "float" && !isOnGrid(tensor),
  );
  return { dtype: grid.name, kept: kept.length };
}

function verdictsOn(rows: TensorDiff[], rounding: ReturnType<typeof roundingOf>): string[] {
  const having = (status: TensorDiff["status"]) => rows.filter((row) => row.status === status);
  const about = (some: TensorDiff[], say: (names: string) => string) =>
    some.length > 0 ? [say(naming(some))] : [];
  const shared = rows.filter((row) => row.a && row.b);
  const scope = shared.length < rows.length ? "In the tensors that they share, " : "";
  const changed = having("changed").length + having("rounded").length;

  let headline = `Values differ in ${changed.toLocaleString("en-US")} of ${counted(shared.length, "shared tensor")}.`;
  if (shared.length === 0) headline = "A and B have no tensor in common.";
  else if (rounding) {
    const exception =
      rounding.kept > 0 ? `, but for ${counted(rounding.kept, "tensor")} left unrounded` : "";
    headline = `${scope}B is exactly A rounded to ${shortDtype(rounding.dtype)}${exception}.`;
  } else if (shared.every((row) => row.changed === 0))
    headline = `${scope}A and B hold the same values.`;

  return [
    headline,
    ...about(
      rows.filter((row) => row.newNonFinite),
      (names) => `B has new NaN or Inf in ${names}.`,
    ),
    ...about(having("removed"), (names) => `B lacks ${names}.`),
    ...about(having("added"), (names) => `Only B has ${names}.`),
    ...about(having("shape-changed"), (names) => `The shape changed for ${names}.`),
    ...about(
      shared.filter((row) => row.a?.dtype !== row.b?.dtype),
      (names) => `The dtype changed for ${names}.`,
    ),
    ...about(
      rows.filter((row) => row.neverMoved),
      (names) =>
        `Never moved: ${names}. Unless frozen, such weights get no gradient, or updates too small for their dtype.`,
    ),
    ...about(having("not-compared"), (names) => `There are no values to compare for ${names}.`),
    ...shared
      .filter((row) => row.a?.name !== row.b?.name)
      .slice(0, 1)
      .map(
        (row) =>
          `Names were matched without their wrappers, as "${row.a?.name}" with "${row.b?.name}".`,
      ),
  ];
}

/** Between two steps of a run every weight differs, and what matters is by how much. */
function describeMovement(weights: TensorDiff[]): string[] {
  const ranked = weights
    .flatMap(({ name, relativeError: share }) => (share && share < Infinity ? { name, share } : []))
    .sort((a, b) => b.share - a.share);
  const [most, median] = [ranked[0], ranked[ranked.length >> 1]];
  if (!most || !median || ranked.length < 3) return [];
  return [
    `The median weight that changed moved by ${formatShare(median.share)} of its norm. "${most.name}" moved most, by ${formatShare(most.share)}.`,
  ];
}
