import type { AuditFinding } from "../checkpoint/audit/finding";
import type { Header, TensorEntry } from "../checkpoint/checkpoint";
import type { DiffSummary, TensorDiff } from "../checkpoint/diff/diff";
import type { Cells, Picture } from "../checkpoint/picture";
import type { Statistics } from "../numeric/statistics";

/** Some work in the background. */
export type Work<Result = object> =
  | { phase: "running"; fraction: number }
  | ({ phase: "done" } & Result)
  | { phase: "cancelled" }
  | { phase: "failed"; message: string };

export type ScanState =
  | Work<{ findings: AuditFinding[]; note?: string; isLoneTensor?: boolean }>
  /** It cannot be read yet, and is read again when it changes. */
  | { phase: "writing"; message: string }
  /** It was there, and is read again if it comes back. */
  | { phase: "gone" };

export type DiffState =
  | Work<DiffSummary & { note?: string }>
  /** A or B has changed or gone, so the rows no longer hold. */
  | { phase: "outdated"; message: string };

/** Long lists come in batches, so that no message keeps either side busy. */
export type ToCheckpointPage =
  /** Forget the contents: they are being read from the start. */
  | { type: "reset" }
  | { type: "header"; header: Header }
  | { type: "tensors"; tensors: TensorEntry[] }
  | { type: "statistics"; statistics: [place: number, statistics: Statistics][] }
  | { type: "scan"; scan: ScanState }
  | { type: "picture"; tensor: string; picture: Work<Picture> }
  | { type: "cells"; tensor: string; cells: Cells }
  /** Starts a comparison, or starts it again. */
  | { type: "comparing"; a: string; b: string }
  | { type: "diffRows"; rows: TensorDiff[] }
  | { type: "diff"; diff: DiffState };

export type FromCheckpointPage =
  | { type: "read" | "cancel" | "checkAll" | "compare" | "swap" | "stopComparing" | "deselect" }
  | { type: "check" | "select"; tensor: string }
  | { type: "cells"; tensor: string; index: number };
