import type { Kernels } from "../../numeric/kernels";
import type { Statistics } from "../../numeric/statistics";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import type { Role } from "../roles";
import type { Scaled } from "../scales";
import type { AuditFinding } from "./finding";

export interface Measured extends StoredTensor {
  role: Role;
  statistics: Statistics;
}

/** What each rule is given. */
export interface Subject {
  kernels: Kernels;
  checkpoint: Checkpoint;
  /** Those that have values. */
  tensors: Measured[];
  /** The checkpoint's `unlisted` that have values. */
  unlisted: Measured[];
  scaled: Map<string, Scaled>;
  step?: number;
  /** The dtype that the run is configured for. */
  dtype?: string;
  /** The weights that an offload folder was made from. */
  model?: Checkpoint;
}

export type Rule = (subject: Subject) => AuditFinding[];

export function isModelWeight({ role, dtype }: Measured): boolean {
  return role === "weight" && dtype.kind === "float";
}
