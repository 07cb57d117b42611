import type * as vscode from "vscode";
import { mayBeUnfinished } from "../../checkpoint/failures";
import { asFailure } from "../../failure";
import { auditScan } from "../../node/checkpoints/audit";
import { scanCheckpoint } from "../../node/checkpoints/scan";
import { isAbandoned, isSettled, type Stamp, stampOf } from "../../node/checkpoints/stamp";
import { poll } from "../../node/run/poll";
import type { Location } from "../../node/tensors/location";
import { runJob } from "../../node/tensors/run-job";
import type { FromCheckpointPage, ToCheckpointPage } from "../../protocol/checkpoint-page";
import { Page } from "../page";
import type { TensorViews } from "../tensors/register";
import { checkpointSettings, type Source } from "./sources";

const POLL_MS = 1000;

export interface SessionHost {
  extensionUri: vscode.Uri;
  tensorViews: TensorViews;
  /** Asks the user what to compare with. */
  pickOther(source: Source): Promise<Source | undefined>;
}

type Task = "scan" | "picture" | "cells" | "diff" | "watch";
type Post = (message: ToCheckpointPage) => void;

/** One open checkpoint: its page, and the background work that the page asks for. */
export class Session {
  private readonly page: Page<ToCheckpointPage, FromCheckpointPage>;
  private readonly tasks = new Map<Task, AbortController>();
  private location?: Location;
  /** The files as they were when the last reading began. */
  private stamp?: Stamp;
  private isWriting = false;

  /** With `baseline`, the page opens on a comparison with it. */
  constructor(
    private readonly host: SessionHost,
    private readonly panel: vscode.WebviewPanel,
    private readonly source: Source,
    private baseline?: Source,
  ) {
    this.page = new Page(panel, host.extensionUri, "checkpoint");
    this.page.onMessage((message) => this.receive(message));
    panel.onDidDispose(() => {
      for (const task of this.tasks.values()) task.abort();
      source.dispose?.();
    });
  }

  private receive(message: FromCheckpointPage): unknown {
    const { location } = this;
    switch (message.type) {
      case "read":
        return this.read();
      case "cancel":
        this.tasks.get("scan")?.abort();
        return this.page.post({ type: "scan", scan: { phase: "cancelled" } });
      case "check":
        return location && this.host.tensorViews.checkTensor(location, message.tensor);
      case "checkAll":
        return location && this.host.tensorViews.checkAll(location);
      case "select":
        return location && this.draw(location, message.tensor);
      case "deselect":
        return this.tasks.get("picture")?.abort();
      case "cells":
        return location && this.showCells(location, message.tensor, message.index);
      case "compare":
        return this.askAndCompare();
      case "stopComparing":
        return this.tasks.get("diff")?.abort();
    }
  }

  /** Ends the task's last run. What that one still says does not reach the page. */
  private begin(task: Task): { signal: AbortSignal; post: Post } {
    this.tasks.get(task)?.abort();
    const controller = new AbortController();
    this.tasks.set(task, controller);
    const { signal } = controller;
    return { signal, post: (message) => signal.aborted || this.page.post(message) };
  }

  private async read(): Promise<void> {
    const { signal, post } = this.begin("scan");
    const { source, baseline } = this;
    this.baseline = undefined;
    this.isWriting = false;
    post({ type: "reset" });
    this.stamp = source.path === undefined ? undefined : await stampOf(source.path);
    if (source.path !== undefined && !signal.aborted) this.watch(source.path);
    try {
      const location = await source.locate(signal);
      this.location = location;
      if (baseline) void this.compare(baseline);
      const scan = await scanCheckpoint(location, {
        stats: true,
        signal,
        onHeader: (header) => post({ type: "header", header }),
        onTensors: (tensors) => post({ type: "tensors", tensors }),
        onStatistics: (statistics) => post({ type: "statistics", statistics }),
        onProgress: (fraction) => post({ type: "scan", scan: { phase: "running", fraction } }),
      });
      const { isLoneTensor } = source;
      const policy = { dtype: checkpointSettings().dtype };
      const findings = isLoneTensor ? [] : await auditScan(location, scan, policy, { signal });
      const note = source.note?.();
      post({ type: "scan", scan: { phase: "done", findings, note, isLoneTensor } });
    } catch (error) {
      if (signal.aborted) return;
      const { code, message } = asFailure(error);
      this.isWriting =
        mayBeUnfinished(code) && this.stamp !== undefined && !isAbandoned(this.stamp);
      post({ type: "scan", scan: { phase: this.isWriting ? "writing" : "failed", message } });
    }
  }

  /** Polls, because network file systems send no events. */
  private watch(path: string): void {
    const { signal, post } = this.begin("watch");
    void poll(POLL_MS, signal, async () => {
      const stamp = await stampOf(path);
      if (!stamp || signal.aborted) return;
      const hasChanged = stamp.key !== this.stamp?.key;
      if (hasChanged && !isSettled(stamp)) {
        this.tasks.get("scan")?.abort();
        post({ type: "scan", scan: { phase: "writing", message: "It has just changed." } });
      } else if (hasChanged || (this.isWriting && isAbandoned(stamp))) void this.read();
    });
  }

  private async draw(location: Location, tensor: string): Promise<void> {
    const { signal, post } = this.begin("picture");
    try {
      const onProgress = (fraction: number) =>
        post({ type: "picture", tensor, picture: { phase: "running", fraction } });
      const picture = await runJob("picture", { location, tensor }, { signal, onProgress });
      post({ type: "picture", tensor, picture: { phase: "done", ...picture } });
    } catch (error) {
      post({ type: "picture", tensor, picture: failed(error) });
    }
  }

  private async showCells(location: Location, tensor: string, index: number): Promise<void> {
    const { signal, post } = this.begin("cells");
    try {
      post({
        type: "cells",
        tensor,
        cells: await runJob("cells", { location, tensor, index }, { signal }),
      });
    } catch (error) {
      post({ type: "picture", tensor, picture: failed(error) });
    }
  }

  private async askAndCompare(): Promise<void> {
    const other = await this.host.pickOther(this.source);
    if (!other) return;
    // A picker does not always give the keys back to a page.
    this.panel.reveal();
    await this.compare(other);
  }

  private async compare(other: Source): Promise<void> {
    const { signal, post } = this.begin("diff");
    const { source } = this;
    post({ type: "comparing", a: other.title, b: source.title });
    try {
      const input = {
        a: await other.locate(signal),
        b: this.location ?? (await source.locate(signal)),
      };
      const summary = await runJob("diff", input, {
        signal,
        onParts: (rows) => post({ type: "diffRows", rows }),
        onProgress: (fraction) => post({ type: "diff", diff: { phase: "running", fraction } }),
      });
      post({
        type: "diff",
        diff: { phase: "done", ...summary, note: source.note?.() ?? other.note?.() },
      });
    } catch (error) {
      post({ type: "diff", diff: failed(error) });
    } finally {
      other.dispose?.();
    }
  }
}

function failed(error: unknown) {
  return { phase: "failed", message: asFailure(error).message } as const;
}
