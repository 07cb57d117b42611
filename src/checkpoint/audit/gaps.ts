// Findings that a checkpoint is not whole, or was not wholly read.
import type { Failure } from "../../failure";
import { type AuditFinding, finding } from "./finding";

export const WAIT_OR_EARLIER =
  "Wait if it is still being written. Otherwise resume from an earlier checkpoint.";

export function unfinishedSave(writer: string, file: string): AuditFinding {
  const message = `${file} is missing, and ${writer} writes it at the end: this save has not finished.`;
  return finding({ kind: "unfinished-save", severity: "error", message, fix: WAIT_OR_EARLIER });
}

export function missingPart(part: string, consequence: string): AuditFinding {
  const message = `It lacks ${part}: ${consequence}.`;
  const fix = "Put back what is missing, or resume from an earlier checkpoint.";
  return finding({ kind: "missing-part", severity: "error", message, fix });
}

/** For a part that only circumstances call for. */
export function likelyMissingPart(message: string, fix: string): AuditFinding {
  return finding({ kind: "missing-part", severity: "warning", message, fix });
}

/** Pickle saves a bound method with its whole object, so the values are there. */
export function uncalled(path: string, method: string): AuditFinding {
  return finding({
    kind: "uncalled-method",
    severity: "error",
    message: `${path ? `Its "${path}"` : "It"} is the method ${method}, and not what that returns. torch.load refuses it by default, and load_state_dict fails on it.`,
    fix: `Save ${method}(), with the parentheses. If you trust this file, load it with weights_only=False and call the method.`,
  });
}

/** For a save that is sound, but was not meant to be resumed from. */
export function weightsOnly(why: string): AuditFinding {
  return finding({
    kind: "weights-only",
    severity: "info",
    message: `It has no optimizer state: ${why}.`,
    fix: "Load it for inference, or to start a new run. To go on with this run, use a checkpoint with optimizer state.",
  });
}

/** For a file that cannot be read, and that the rest may not need. */
export function unreadPart({ message }: Failure, name?: string): AuditFinding {
  return finding({
    kind: "not-checked",
    severity: "warning",
    message: `${name ?? "One of its files"} was not checked. ${message}`,
    fix: "If nothing loads that file, move it out of the folder.",
  });
}
