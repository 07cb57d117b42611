import { readdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import * as vscode from "vscode";
import { RUNS_FOLDER } from "../../node/run/launch";
import { poll } from "../../node/run/poll";
import type { RunSource } from "../../node/run/source";
import { RECORD_SUFFIX } from "../../protocol/events";
import type { RunCatalog } from "./catalog";

const RECORDS = `**/*${RECORD_SUFFIX}`;
/** Naming any exclusion also turns off the user's own, which may well hide run folders. */
const NEVER_RUNS = "**/{.git,node_modules,site-packages}/**";
const POLL_MS = 1000;
/** Watchers miss what other hosts write to a network file system, so we search this often anyway. */
const SEARCH_INTERVAL_MS = 30_000;
/** The share of the time that searching may take, which holds it back in a very large workspace. */
const SEARCH_BUDGET = 0.1;
const OPENED = "openedRunFolders";
const MOST_OPENED = 20;

/** Finds the workspace's run folders, those that git ignores and those that appear later too. */
export class RunDiscovery implements vscode.Disposable {
  private readonly polling = new AbortController();
  private readonly subscriptions: vscode.Disposable[];
  /** The `.ulpscope/runs` folders that we know of outside the workspace's roots. */
  private readonly nests = new Set<string>();
  private somethingAppeared = true;
  private lastSearch = { endedAt: 0, tookMs: 0 };

  constructor(
    private readonly catalog: RunCatalog,
    private readonly state: vscode.Memento,
  ) {
    for (const folder of this.opened) catalog.addFolder(folder);
    // Of a record in a folder that was made with it, a watcher may report only the folder.
    const watcher = vscode.workspace.createFileSystemWatcher("**", false, true, true);
    this.subscriptions = [
      watcher,
      watcher.onDidCreate((uri) => {
        if (uri.path.endsWith(RECORD_SUFFIX)) void catalog.refresh(this.found(uri));
        else this.somethingAppeared = true;
      }),
      vscode.workspace.onDidChangeWorkspaceFolders(() => this.search()),
    ];
    void poll(POLL_MS, this.polling.signal, () => this.listDefaultFolders());
    void poll(POLL_MS, this.polling.signal, () => this.searchIfDue());
  }

  /** Keeps a folder that the user opened in the list, also after a reload. */
  async remember(folder: string): Promise<void> {
    const others = this.opened.filter((it) => it !== folder);
    await this.state.update(OPENED, [...others, folder].slice(-MOST_OPENED));
  }

  private get opened(): string[] {
    return this.state.get<string[]>(OPENED) ?? [];
  }

  async search(): Promise<void> {
    const startedAt = Date.now();
    this.somethingAppeared = false;
    for (const record of await vscode.workspace.findFiles(RECORDS, NEVER_RUNS)) this.found(record);
    this.lastSearch = { endedAt: Date.now(), tookMs: Date.now() - startedAt };
  }

  dispose(): void {
    this.polling.abort();
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private async searchIfDue(): Promise<void> {
    const restedMs = Date.now() - this.lastSearch.endedAt;
    const isWanted = this.somethingAppeared || restedMs > SEARCH_INTERVAL_MS;
    // A search that fails is tried again when the next is due.
    if (isWanted && restedMs > this.lastSearch.tookMs / SEARCH_BUDGET) {
      await this.search().catch(() => {});
    }
  }

  private found(record: vscode.Uri): RunSource {
    const folder = dirname(record.fsPath);
    if (dirname(folder).endsWith(RUNS_FOLDER)) this.nests.add(dirname(folder));
    return this.catalog.addFolder(folder);
  }

  private async listDefaultFolders(): Promise<void> {
    const roots = vscode.workspace.workspaceFolders ?? [];
    const inRoots = roots.map(({ uri }) => join(uri.fsPath, RUNS_FOLDER));
    for (const nest of new Set([...inRoots, ...this.nests])) {
      for (const entry of await readdir(nest, { withFileTypes: true }).catch(() => [])) {
        if (entry.isDirectory()) this.catalog.addFolder(join(nest, entry.name));
      }
    }
  }
}
