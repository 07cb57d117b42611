/** Work that ends sooner shows no bar, which would only flicker. */
const QUIET_MS = 300;
const WIDTH = 30;
const CLEAR_LINE = "\r\x1b[K";

/** Draws a bar on standard error while `work` runs, if that is a terminal. */
export async function withProgressBar<Result>(
  label: string,
  work: (onProgress: (fraction: number) => void) => Promise<Result>,
): Promise<Result> {
  const started = performance.now();
  let isDrawn = false;
  try {
    return await work((fraction) => {
      if (!process.stderr.isTTY || performance.now() - started < QUIET_MS) return;
      const bar = "█".repeat(Math.round(fraction * WIDTH)).padEnd(WIDTH, "░");
      process.stderr.write(`${CLEAR_LINE}${label} ${bar} ${Math.floor(fraction * 100)}%`);
      isDrawn = true;
    });
  } finally {
    if (isDrawn) process.stderr.write(CLEAR_LINE);
  }
}
