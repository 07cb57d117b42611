import { formatNumber, formatShape, formatShare, shortDtype } from "../../protocol/format";
import type { TensorDiff } from "./diff";

export interface DiffColumn {
  title: string;
  cell(row: TensorDiff): string;
  align?: "right";
  /** For a column of figures: what they mean, and the one to sort by. */
  meaning?: string;
  value?(row: TensorDiff): number | undefined;
}

/** A diff's columns, the same in the editor and in the terminal. */
export const DIFF_COLUMNS: DiffColumn[] = [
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
  figures(
    "Changed",
    "The share of values that differ.",
    ({ changed = 0, count = 0 }) => changed / (count || 1),
    formatShare,
  ),
  figures("Max error", "The largest |B − A|.", (row) => row.maxAbsError),
  figures("Relative", "‖B − A‖ / ‖A‖.", (row) => row.relativeError),
  figures("Max ULPs", "The largest change, in steps of the coarser dtype.", (row) => row.maxUlps),
  figures("Mean ULPs", "The mean change, in steps of the coarser dtype.", (row) => row.meanUlps),
];

function figures(
  title: string,
  meaning: string,
  value: (row: TensorDiff) => number | undefined,
  format: (value: number) => string = formatNumber,
): DiffColumn {
  const cell = (row: TensorDiff) => {
    const figure = value(row);
    return figure ? format(figure) : "";
  };
  return { title, meaning, value, cell, align: "right" };
}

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
