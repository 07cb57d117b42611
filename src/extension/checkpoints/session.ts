import * as vscode from "vscode";
import { mayBeUnfinished } from "../../checkpoint/failures";
import { asFailure } from "../../failure";
import { auditScan } from "../../node/checkpoints/audit";
import type { Followed } from "../../node/checkpoints/followed";
import { scanCheckpoint } from "../../node/checkpoints/scan";
import { isAbandoned } from "../../node/checkpoints/stamp";
import { poll } from "../../node/run/poll";
import type { Location } from "../../node/tensors/location";
import { runJob } from "../../node/tensors/run-job";
import type { FromCheckpointPage, ToCheckpointPage } from "../../protocol/checkpoint-page";
import { Page } from "../page";
import type { TensorViews } from "../tensors/register";
import { Comparison } from "./comparison";
import { follow } from "./saves";
import { checkpointSettings, onDisk, type Source } from "./sources";

const POLL_MS = 1000;

export interface SessionHost {
  extensionUri: vscode.Uri;
  tensorViews: TensorViews;
  /** Asks the user what to compare with. */
  pickOther(source: Source): Promise<Source | undefined>;
}

type Task = "scan" | "picture" | "cells" | "watch";
type Post = (message: ToCheckpointPage) => void;

/** One open checkpoint: its page, and the background work that the page asks for. */
export class Session {
  private readonly page: Page<ToCheckpointPage, FromCheckpointPage>;
  private readonly tasks = new Map<Task, AbortController>();
  private location?: Location;
  private readonly file?: Followed;
  private comparison?: Comparison;
  private isWriting = false;

  /** With `baseline`, the page opens on a comparison in which that is A. */
  constructor(
    private readonly host: SessionHost,
    private readonly panel: vscode.WebviewPanel,
    private readonly source: Source,
    private baseline?: Source,
  ) {
    this.file = source.path === undefined ? undefined : follow(source.path);
    this.page = new Page(panel, host.extensionUri, "checkpoint");
    this.page.onMessage((message) => this.receive(message));
    panel.onDidDispose(() => {
      for (const task of this.tasks.values()) task.abort();
      this.comparison?.stop();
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
      case "swap":
        return this.comparison?.swap();
      case "stopComparing":
        return this.comparison?.stop();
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
    const { source, baseline, file } = this;
    this.baseline = undefined;
    this.isWriting = false;
    post({ type: "reset" });
    // Until the reading is marked, the watch would take it for another change.
    this.tasks.get("watch")?.abort();
    await file?.mark();
    if (file && !signal.aborted) this.watch(file);
    try {
      const location = file ? { path: file.path } : await source.locate(signal);
      this.location = location;
      if (baseline) void this.compareWith(baseline).run();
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
      const note =
        file && file.path !== file.original
          ? `It has moved to ${vscode.workspace.asRelativePath(file.path)}.`
          : source.note?.();
      post({ type: "scan", scan: { phase: "done", findings, note, isLoneTensor } });
    } catch (error) {
      if (signal.aborted) return;
      const { code, message } = asFailure(error);
      const stamp = file?.stamp;
      this.isWriting = mayBeUnfinished(code) && stamp !== undefined && !isAbandoned(stamp);
      post({ type: "scan", scan: { phase: this.isWriting ? "writing" : "failed", message } });
    }
  }

  /** Polls, because network file systems send no events. */
  private watch(file: Followed): void {
    const { signal, post } = this.begin("watch");
    // A path that never led anywhere has a failure of its own to show.
    const wasThere = file.stamp !== undefined;
    void poll(POLL_MS, signal, async () => {
      const change = await file.look();
      if (signal.aborted || (change === "gone" && !wasThere)) return;
      if (change === "gone" || change === "writing") {
        this.tasks.get("scan")?.abort();
        const writing = { phase: "writing", message: "It has just changed." } as const;
        post({ type: "scan", scan: change === "gone" ? { phase: "gone" } : writing });
      } else if (change === "changed" || (this.isWriting && file.stamp && isAbandoned(file.stamp)))
        void this.read();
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
    const other = await this.host.pickOther(this.shown());
    if (!other) return;
    // A picker does not always give the keys back to a page.
    this.panel.reveal();
    await this.compareWith(other).run({ olderFirst: true });
  }

  private compareWith(other: Source): Comparison {
    this.comparison?.stop();
    this.comparison = new Comparison(other, this.shown(), (message) => this.page.post(message));
    return this.comparison;
  }

  /** What the page shows now, as a source that its user need not dispose of. */
  private shown(): Source {
    const { source, file } = this;
    if (file) return onDisk(file.path);
    const locate = async (signal: AbortSignal) => this.location ?? source.locate(signal);
    return { ...source, locate, dispose: undefined };
  }
}

function failed(error: unknown) {
  return { phase: "failed", message: asFailure(error).message } as const;
}
