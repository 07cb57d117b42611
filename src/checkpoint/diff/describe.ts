import { formatNumber, formatShape, formatShare, shortDtype } from "../../protocol/format";
import type { TensorDiff } from "./diff";

/** A diff's columns, the same in the editor and in the terminal. */
export const DIFF_COLUMNS: { title: string; cell(row: TensorDiff): string; align?: "right" }[] = [
  { title: "Tensor", cell: ({ name }) => name },
  { title: "Status", cell: describeStatus },
  {
    title: "Dtype",
    cell: ({ a, b }) => change(a && shortDtype(a.dtype), b && shortDtype(b.dtype)),
  },
  {
    title: "Shape",
    cell: ({ a, b }) => change(a && formatShape(a.shape), b && formatShape(b.shape)),
  },
  {
    title: "Changed",
    align: "right",
    cell: ({ changed, count = 1 }) => (changed ? formatShare(changed / count) : ""),
  },
  { title: "Max error", align: "right", cell: (row) => figure(row.maxAbsError) },
  { title: "Relative", align: "right", cell: (row) => figure(row.relativeError) },
  { title: "Max ULPs", align: "right", cell: (row) => figure(row.maxUlps) },
  { title: "Mean ULPs", align: "right", cell: (row) => figure(row.meanUlps) },
];

const figure = (value?: number) => (value ? formatNumber(value) : "");

const change = (a?: string, b?: string) => (a && b && a !== b ? `${a} → ${b}` : (a ?? b ?? ""));

function describeStatus({ status, roundedTo, neverMoved, newNonFinite }: TensorDiff): string {
  if (roundedTo) return `rounded to ${shortDtype(roundedTo)}`;
  if (newNonFinite) return "new NaN or Inf";
  if (status === "removed" || status === "added")
    return `only in ${status === "added" ? "B" : "A"}`;
  return neverMoved ? "never moved" : status.replace("-", " ");
}

/** Whether there is anything to say about it. */
export const isNotable = ({ status, neverMoved }: TensorDiff) => status !== "same" || neverMoved;
