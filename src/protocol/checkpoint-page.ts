import type { Listing } from "../checkpoint/checkpoint";
import type { Statistics } from "../numeric/statistics";

export type ScanState =
  | { phase: "scanning"; fraction: number }
  | { phase: "done" }
  | { phase: "cancelled" }
  | { phase: "failed"; message: string };

export type ToCheckpointPage =
  /** Forget everything: the file is being read from the start. */
  | { type: "reset" }
  | { type: "listing"; listing: Listing }
  /** For the next tensors in the listing's order. */
  | { type: "statistics"; statistics: Statistics[] }
  | { type: "scan"; scan: ScanState };

export type FromCheckpointPage =
  { type: "read" } | { type: "cancel" } | { type: "check"; tensor: string };
