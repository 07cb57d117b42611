import { counted } from "../../protocol/format";

/** The part of a run's Finding that applies to a checkpoint. */
export interface AuditFinding {
  kind: string;
  severity: "error" | "warning" | "info";
  message: string;
  fix: string;
  phase: "checkpoint";
  /** The first of `tensors`. */
  module?: string;
  /** The tensors that show the fault: at most `MAX_NAMED` of `count`. */
  tensors?: string[];
  count?: number;
  /** The checkpoint's path and step. */
  file?: string;
  step?: number;
}

const MAX_NAMED = 100;

export function finding(
  fields: Pick<AuditFinding, "kind" | "severity" | "message" | "fix">,
  about: readonly { name: string }[] = [],
): AuditFinding {
  const tensors = about.slice(0, MAX_NAMED).map(({ name }) => name);
  const named = about.length > 0 && { module: tensors[0], tensors, count: about.length };
  return { ...fields, phase: "checkpoint", ...named };
}

/** `"a"`, or `"a" and 2 other tensors`. Numbered optimizer state comes with its parameter. */
export function naming(tensors: readonly { name: string; parameter?: string }[]): string {
  const owner = tensors[0]?.parameter ? ` (of "${tensors[0].parameter}")` : "";
  const others = tensors.length > 1 ? ` and ${counted(tensors.length - 1, "other tensor")}` : "";
  return `"${tensors[0]?.name}"${owner}${others}`;
}
