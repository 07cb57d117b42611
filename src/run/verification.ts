// Whether a recovery was shown to be sound.
import type { EventOf } from "../protocol/events";

type Verification = EventOf<"verification">;

export type RecoveryVerdict = Pick<Verification, "outcome" | "message" | "finding">;

/** One difference outweighs any agreement, and one agreement a comparison that was not possible. */
const WEIGHT: readonly Verification["outcome"][] = ["differs", "same", "unverified"];

/**
 * Of the first recovery at or after `fromStep`, over what was saved and the other replicas.
 * Undefined until the probe has said anything about it.
 */
export function recoveryVerdict(
  verifications: readonly Verification[],
  fromStep = 0,
): RecoveryVerdict | undefined {
  const later = verifications.filter(({ after, step }) => after !== "routine" && step >= fromStep);
  const parts = later.filter(({ step }) => step === later[0]?.step);
  const outcome = WEIGHT.find((it) => parts.some((part) => part.outcome === it));
  if (!outcome) return undefined;
  const telling = parts.filter((part) => (part.outcome === "differs") === (outcome === "differs"));
  return {
    outcome,
    message: [...new Set(telling.map(({ message }) => message))].join(" "),
    finding: telling.find(({ finding }) => finding !== undefined)?.finding,
  };
}
