import type { TensorReport } from "../quantize/report";

export interface CheckedTensors {
  /** From a live layer's capture, like the notes. */
  step?: string;
  note?: string;
  tensors: (TensorReport & { note?: string })[];
}

export type CheckState =
  /** The trainer has not sent the tensors yet. */
  | { phase: "waiting" }
  | { phase: "checking"; fraction: number }
  | { phase: "cancelled" }
  | { phase: "failed"; message: string }
  | ({ phase: "done" } & CheckedTensors);

/** Each message holds the page's whole state. */
export type ToCheckPage = { title: string } & CheckState;

export type FromCheckPage = { type: "ready" } | { type: "cancel" } | { type: "again" };
