import type { AuditFinding } from "../../checkpoint/audit/finding";
import { mayBeUnfinished } from "../../checkpoint/failures";
import { stepInPath } from "../../checkpoint/step";
import { asFailure } from "../../failure";
import { type AuditSettings, auditCheckpoint } from "./audit";
import { scanCheckpoint, type WorkOptions } from "./scan";
import { isAbandoned, isSettled, type Stamp, stampOf } from "./stamp";

export type Condition =
  | { state: "unknown" | "writing" }
  /** Its listing reads well, and its values have not been looked at. */
  | { state: "listed" }
  | { state: "audited"; findings: AuditFinding[] }
  | { state: "unreadable"; message: string };

/** Follows one checkpoint on disk, from the start of its save to its deletion. */
export class Tracker {
  condition: Condition = { state: "unknown" };
  step?: number;
  stamp?: Stamp;
  /** The stamp and the settings that `condition` is about. */
  private judged?: string;

  constructor(readonly path: string) {
    this.step = stepInPath(path);
  }

  /** Looks at the files' sizes and times only. Resolves to whether anything changed. */
  async look(): Promise<boolean> {
    const before = this.stamp?.key;
    this.stamp = await stampOf(this.path);
    if (this.stamp?.key === before) return false;
    this.judged = undefined;
    const isWriting = this.stamp && !isSettled(this.stamp);
    this.condition = { state: isWriting ? "writing" : "unknown" };
    return true;
  }

  /** Reads it if it has settled and is not yet judged: all of it, if it is within `auditBytes`. */
  async judge(settings: AuditSettings, auditBytes: number, options: WorkOptions): Promise<boolean> {
    const { stamp, path } = this;
    if (!stamp || !isSettled(stamp)) return false;
    const audits = stamp.bytes <= auditBytes;
    const key = `${stamp.key} ${settings.dtype}`;
    const { state } = this.condition;
    const isDue = (state === "writing" && isAbandoned(stamp)) || (state === "listed" && audits);
    if (this.judged === key && !isDue) return false;

    let condition: Condition = { state: "listed" };
    try {
      if (audits) {
        const { step, findings } = await auditCheckpoint({ path }, settings, options);
        const isUnfinished = findings.some(({ kind }) => kind === "unfinished-save");
        condition =
          isUnfinished && !isAbandoned(stamp)
            ? { state: "writing" }
            : { state: "audited", findings };
        this.step = step;
      } else this.step = (await scanCheckpoint({ path }, options)).header.step;
    } catch (error) {
      const { code, message } = asFailure(error);
      if (code === "cancelled") return false;
      condition =
        mayBeUnfinished(code) && !isAbandoned(stamp)
          ? { state: "writing" }
          : { state: "unreadable", message };
    }
    // A verdict on a file that changed meanwhile is about neither version.
    if ((await stampOf(path))?.key !== stamp.key) return false;
    [this.condition, this.judged] = [condition, key];
    return true;
  }
}
