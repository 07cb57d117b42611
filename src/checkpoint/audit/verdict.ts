// What a checkpoint's findings come to. "Safe to resume" takes more than no error: it has weights,
// every value was read, and every part that its trainer needs is there.
import { counted } from "../../protocol/format";
import type { AuditFinding } from "./finding";

/** Kinds that stand against resuming whatever their severity, the weightiest first. */
const DOUBTS = [
  ["zero-tail", "may be damaged", "not known to be safe: it ends in zeros"],
  ["mixed-saves", "may be mixed", "not known to be safe: its files seem to be of two saves"],
  ["unlike-average", "may be overwritten", "not known to be safe: it is unlike its own average"],
  ["missing-part", "may be unfinished", "not known to be safe: a part seems to be missing"],
  ["not-checked", "not all read", "not known to be safe: some of it was not read"],
  ["one-part", "one part", "not enough to resume from: it is one part of a checkpoint"],
  ["weights-only", "weights only", "not enough to resume from: it has only weights"],
] as const;

export interface Verdict {
  /** Whether it may be picked to resume from. */
  isClean: boolean;
  tone: "error" | "warning" | "info" | "ok";
  /** For a row of a list. */
  label: string;
  words: string;
}

export function verdictOn(findings: readonly AuditFinding[]): Verdict {
  const count = (severity: string) => findings.filter((it) => it.severity === severity).length;
  const [errors, warnings] = [count("error"), count("warning")];
  if (errors > 0) {
    const words = `not safe to resume, ${counted(errors, "error")}`;
    return { isClean: false, tone: "error", label: "not safe", words };
  }
  const doubt = DOUBTS.find(([kind]) => findings.some((it) => it.kind === kind));
  if (doubt) {
    const [, label, words] = doubt;
    return { isClean: false, tone: warnings > 0 ? "warning" : "info", label, words };
  }
  if (warnings === 0) return { isClean: true, tone: "ok", label: "clean", words: "safe to resume" };
  const words = `can be resumed, with ${counted(warnings, "warning")}`;
  return { isClean: true, tone: "warning", label: "warning", words };
}
