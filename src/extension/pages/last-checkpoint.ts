// The overview's line on where a run can be resumed from.
import { verdictOn } from "../../checkpoint/audit/verdict";
import type { Tracker } from "../../node/checkpoints/tracker";
import { counted } from "../../protocol/format";
import { checkpointName } from "../../run/describe";
import type { CheckpointLine } from "../../run/pages";

type Save = Pick<Tracker, "path" | "step" | "condition">;

/**
 * `saves` are oldest first, and `missing` counts those that are not on this machine. An audit reads
 * only the file, so a save from after `errorStep` is pointed out even if it is clean. `safeStep`
 * replaces it where the harm came before it showed.
 */
export function lastCheckpoint(
  saves: readonly Save[],
  missing: number,
  errorStep: number | undefined,
  trouble = "error",
  safeStep = errorStep,
): CheckpointLine {
  const verdictOf = ({ condition }: Save) =>
    condition.state === "audited" ? verdictOn(condition.findings) : undefined;
  const isPending = ({ condition }: Save) => !["audited", "unreadable"].includes(condition.state);
  const clean = saves.findLast((it) => verdictOf(it)?.isClean);
  const best = clean ?? saves.findLast((it) => (verdictOf(it)?.tone ?? "error") !== "error");
  const newer = saves.slice(best ? saves.indexOf(best) + 1 : 0);
  const pending = newer.filter(isPending).length;
  const unfit = newer.length - pending;
  const noun = best ? "newer save" : "save";
  const isAfterError = (best?.step ?? -Infinity) > (safeStep ?? Infinity);
  const before = saves.findLast(
    (it) => verdictOf(it)?.isClean && (it.step ?? Infinity) <= (safeStep ?? -Infinity),
  );
  const sentences = [
    best && best !== clean && `It is ${verdictOf(best)?.words}.`,
    isAfterError && `It was saved after the ${trouble} on step ${errorStep}.`,
    isAfterError && before && `The last before that is ${checkpointName(before.path)}.`,
    unfit > 0 && `${counted(unfit, noun)} cannot be trusted.`,
    pending > 0 && `${counted(pending, noun)} not audited.`,
    !clean && missing > 0 && `${counted(missing, "save")} deleted or elsewhere.`,
    saves.length + missing === 0 && "No save was seen.",
  ];
  return {
    link: best && {
      label: checkpointName(best.path),
      target: { type: "openCheckpoint", path: best.path },
    },
    isClean: clean !== undefined,
    note: sentences.filter(Boolean).join(" "),
  };
}
