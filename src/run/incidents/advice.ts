// What to do about each kind of incident.
import type { IncidentKind } from "./incident";

export const ADVICE: Record<IncidentKind, string> = {
  exception: "Fix what raised it, and start the job again.",
  "out-of-memory": "Use a smaller batch, or activation checkpointing, and start the job again.",
  exit: "Look in the job's log for why the script exited.",
  crash: "Native code crashed. Look in the job's log for its stack, and check the node's hardware.",
  signal: "Look in the scheduler's log for a time limit or a preemption, unless you ended it.",
  killed: "Look in the node's log for an out-of-memory kill, and in the scheduler's for a limit.",
  hang: "Check that every rank calls the same collectives, and that its data loader is not stuck.",
  straggler: "Check that rank's node and its data loading.",
  rollback: "Look at the loss just before the script went back to a checkpoint.",
  dropped: "Look in that replica's log for why it left the quorum.",
  supervision: "Look in the controller's log for Monarch's full report.",
};
