import * as vscode from "vscode";
import { RunFolder } from "../../node/run/folder";
import { poll } from "../../node/run/poll";
import { type RunSource, statusOfRun } from "../../node/run/source";
import { startTime } from "../../run/run";

const POLL_MS = 500;
/** A run that is over changes only if it is restarted, so it is looked at on every tenth poll. */
const IDLE_POLLS = 10;

/** The runs that the window knows of, kept up to date. */
export class RunCatalog implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChange = this.changed.event;

  private readonly followed = new Map<string, { run: RunSource; following: AbortController }>();

  /** Newest first. A folder with nothing to show yet is left out. */
  get runs(): RunSource[] {
    return [...this.followed.values()]
      .flatMap(({ run }) => [run, ...(run.earlier ?? [])])
      .filter(({ processes, problems }) => processes.length > 0 || problems.length > 0)
      .sort((a, b) => startedAt(b) - startedAt(a));
  }

  get(key: string): RunSource | undefined {
    return this.followed.get(key)?.run;
  }

  addFolder(path: string): RunSource {
    // Through a Uri, so that a Windows drive letter has one spelling.
    const key = vscode.Uri.file(path).fsPath;
    return this.get(key) ?? this.add(new RunFolder(key));
  }

  /** Replaces any run with the same key. */
  add(run: RunSource): RunSource {
    this.forget(run.key);
    const following = new AbortController();
    this.followed.set(run.key, { run, following });

    let polls = 0;
    // A loop each, so that a long record or a slow disk holds up no other run.
    void poll(POLL_MS, following.signal, async () => {
      const isIdle = run.processes.length > 0 && ["finished", "killed"].includes(statusOfRun(run));
      if (polls++ % IDLE_POLLS === 0 || !isIdle) await this.refresh(run);
    });
    return run;
  }

  async refresh(run: RunSource): Promise<void> {
    if (await run.refresh()) this.changed.fire();
  }

  dispose(): void {
    for (const key of this.followed.keys()) this.forget(key);
    this.changed.dispose();
  }

  private forget(key: string): void {
    this.followed.get(key)?.following.abort();
    this.get(key)?.dispose();
    this.followed.delete(key);
  }
}

/** Of its newest process, in Unix seconds, so that a restart brings a run back to the top. */
export function startedAt({ processes }: RunSource): number {
  return processes.reduce((newest, process) => Math.max(newest, startTime(process)), 0);
}
