import type { Followed } from "../../node/checkpoints/followed";
import { poll } from "../../node/run/poll";

const POLL_MS = 1000;

/**
 * Calls `tell` once, if the checked file changes or goes. A check is not run again unasked, since
 * it takes the cores of a machine that may be training.
 */
export function whenOutdated(
  file: Followed | undefined,
  signal: AbortSignal,
  tell: (message: string) => void,
): void {
  if (!file) return;
  const told = new AbortController();
  void poll(POLL_MS, AbortSignal.any([signal, told.signal]), async () => {
    const change = await file.look();
    if (change === "same" || signal.aborted) return;
    told.abort();
    tell(
      change === "gone"
        ? "The checkpoint was deleted, or moved to where it was not found."
        : "The checkpoint has changed or moved since this check. Check Again reads it as it is now.",
    );
  });
}
