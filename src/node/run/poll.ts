import { setTimeout as delay } from "node:timers/promises";

/** Calls `task` now and `intervalMs` after each call ends, until `signal` aborts. */
export async function poll(
  intervalMs: number,
  signal: AbortSignal,
  task: () => Promise<unknown>,
): Promise<void> {
  while (!signal.aborted) {
    await task();
    await delay(intervalMs, undefined, { signal }).catch(() => {});
  }
}
