import { formatNumber, formatShape, formatShare, shortDtype } from "../../protocol/format";
import type { TensorDiff } from "./rows";
import { kindsOf } from "./verdicts";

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
  figures("Max ULPs", "The largest change, in steps of the coarser dtype.", ulps("maxUlps")),
  figures("Mean ULPs", "The mean change, in steps of the coarser dtype.", ulps("meanUlps")),
];

/** A quantized weight's real values are float32, whose steps say nothing of the quantizer's. */
function ulps(key: "maxUlps" | "meanUlps") {
  return (row: TensorDiff) => (row.scaled ? undefined : row[key]);
}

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

function describeStatus(row: TensorDiff): string {
  const { status, a, b, roundedTo, neverMoved } = row;
  const sides = [a?.nonFinite && "A", b?.nonFinite && "B"].filter(Boolean).join(" and ");
  const only = `only in ${a ? "A" : "B"}`;
  if (sides && status === "tied") return `${kindsOf([a, b])} in ${sides}, tied`;
  if (sides) return a && b ? `${kindsOf([a, b])} in ${sides}` : `${kindsOf([a, b])}, ${only}`;
  if (roundedTo) return `rounded to ${shortDtype(roundedTo)}`;
  if (status === "tied" || status === "constant") return `${status}, ${only}`;
  if (status === "removed" || status === "added") return only;
  return neverMoved ? "never moved" : status.replace("-", " ");
}

/** How bad the NaN or Inf on either side are. Undefined if there are none. */
export function severityOf({ a, b }: TensorDiff): "error" | "info" | undefined {
  const severities = [a?.nonFinite?.severity, b?.nonFinite?.severity];
  return severities.includes("error") ? "error" : severities.find(Boolean);
}

/** Whether there is anything to say about it. */
export function isNotable(row: TensorDiff): boolean {
  const isQuiet = ["same", "tied", "constant"].includes(row.status) && !row.neverMoved;
  return !isQuiet || severityOf(row) !== undefined;
}

/** The rest keep their order. */
export function nonFiniteFirst(rows: readonly TensorDiff[]): TensorDiff[] {
  const rank = (row: TensorDiff) => ["error", "info", undefined].indexOf(severityOf(row));
  return rows.toSorted((a, b) => rank(a) - rank(b));
}
