// Of several ranks that stand still, the one that the others wait for.
import type { EventOf } from "../../protocol/events";
import type { ProcessState } from "../process";

export interface Standing {
  process: ProcessState;
  step: number;
  phase?: string;
  /** Absent for a process that was frozen, or that had not stood still for long. */
  stall?: EventOf<"stall">;
}

/** In the order of a step. Whatever else a rank does comes between two steps. */
const IN_STEP = ["forward", "backward", "optimizer"];

export function isInStep(phase: string | undefined): boolean {
  return IN_STEP.includes(phase ?? "");
}

/** Negative if `a` had got less far than `b`. */
export function comparePositions(a: Standing, b: Standing): number {
  return a.step - b.step || IN_STEP.indexOf(a.phase ?? "") - IN_STEP.indexOf(b.phase ?? "");
}

/** Negative if `b` is more likely to be waiting for `a` than the other way round. */
export function compareLag(a: Standing, b: Standing): number {
  return compareEvidence(a, b) || comparePositions(a, b);
}

/** Whether something other than their positions shows that `other` waits for `laggard`. */
export function waitsFor(other: Standing, laggard: Standing): boolean {
  return compareEvidence(laggard, other) < 0;
}

function compareEvidence(a: Standing, b: Standing): number {
  const waiting = ({ stall }: Standing) => Number(stall?.waiting ?? false);
  const launched = ({ stall }: Standing) => stall?.collectives ?? -1;
  return waiting(a) - waiting(b) || launched(a) - launched(b);
}
