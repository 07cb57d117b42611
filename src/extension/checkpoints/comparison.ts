import * as vscode from "vscode";
import { asFailure } from "../../failure";
import type { Followed } from "../../node/checkpoints/followed";
import { isOlder } from "../../node/checkpoints/order";
import { poll } from "../../node/run/poll";
import type { Location } from "../../node/tensors/location";
import { runJob } from "../../node/tensors/run-job";
import type { ToCheckpointPage } from "../../protocol/checkpoint-page";
import { follow } from "./saves";
import type { Source } from "./sources";

const POLL_MS = 1000;

interface Side {
  source: Source;
  file?: Followed;
}

const sideOf = (source: Source): Side => ({
  source,
  file: source.path === undefined ? undefined : follow(source.path),
});

const titleOf = ({ source, file }: Side) =>
  file ? vscode.workspace.asRelativePath(file.path) : source.title;

/** Two checkpoints on one page. They are compared again whenever either changes. */
export class Comparison {
  private sides: [a: Side, b: Side];
  private work = new AbortController();

  constructor(
    a: Source,
    b: Source,
    private readonly post: (message: ToCheckpointPage) => void,
  ) {
    this.sides = [sideOf(a), sideOf(b)];
  }

  /** With `olderFirst`, A and B are swapped if need be. */
  async run({ olderFirst = false } = {}): Promise<void> {
    this.work.abort();
    this.work = new AbortController();
    const { signal } = this.work;
    // A comparison that was stopped may still answer, and must not reach the page.
    const post = (message: ToCheckpointPage) => signal.aborted || this.post(message);
    await Promise.all(this.sides.map(({ file }) => file?.mark()));
    const isReversed = olderFirst && (await this.isReversed(signal));
    if (signal.aborted) return;
    if (isReversed) this.sides.reverse();

    const [a, b] = this.sides;
    post({ type: "comparing", a: titleOf(a), b: titleOf(b) });
    const reading = new AbortController();
    this.watch(signal, reading);
    const own = AbortSignal.any([signal, reading.signal]);
    try {
      const input = { a: await locate(a, own), b: await locate(b, own) };
      const summary = await runJob("diff", input, {
        signal: own,
        onParts: (rows) => post({ type: "diffRows", rows }),
        onProgress: (fraction) => post({ type: "diff", diff: { phase: "running", fraction } }),
      });
      const note = b.source.note?.() ?? a.source.note?.();
      post({ type: "diff", diff: { phase: "done", ...summary, note } });
    } catch (error) {
      const { message } = asFailure(error);
      if (!own.aborted) post({ type: "diff", diff: { phase: "failed", message } });
    }
  }

  swap(): Promise<void> {
    this.sides.reverse();
    return this.run();
  }

  stop(): void {
    this.work.abort();
    for (const { source } of this.sides) source.dispose?.();
  }

  /** A trainer's memory is newer than any file, and a model on the Hub is older. */
  private async isReversed(signal: AbortSignal): Promise<boolean> {
    const [a, b] = this.sides;
    if (a.file && b.file) return isOlder(b.file.path, a.file.path, { signal });
    const rank = ({ source, file }: Side) => (source.isLive ? 2 : file ? 1 : 0);
    return rank(b) < rank(a);
  }

  private watch(signal: AbortSignal, reading: AbortController): void {
    void poll(POLL_MS, signal, async () => {
      const changes = await Promise.all(this.sides.map(({ file }) => file?.look()));
      if (signal.aborted) return;
      const [gone, writing] = [changes.indexOf("gone"), changes.indexOf("writing")];
      if (gone >= 0 || writing >= 0) {
        reading.abort();
        const message =
          gone >= 0
            ? `${"AB"[gone]} was deleted, or moved to where it was not found.`
            : `${"AB"[writing]} is being written. They will be compared again when it is complete.`;
        this.post({ type: "diff", diff: { phase: "outdated", message } });
      } else if (changes.includes("changed") || reading.signal.aborted) void this.run();
    });
  }
}

async function locate({ source, file }: Side, signal: AbortSignal): Promise<Location> {
  return file ? { path: file.path } : source.locate(signal);
}
