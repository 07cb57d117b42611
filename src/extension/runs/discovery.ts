import { readdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import * as vscode from "vscode";
import { RUNS_FOLDER } from "../../node/run/launch";
import { poll } from "../../node/run/poll";
import { RECORD_SUFFIX } from "../../protocol/events";
import type { RunCatalog } from "./catalog";

const RECORDS = `**/*${RECORD_SUFFIX}`;
/** Naming any exclusion also turns off the user's own, which may well hide run folders. */
const NEVER_RUNS = "**/{.git,node_modules,site-packages}/**";
const POLL_MS = 1000;

/** Finds the workspace's run folders, those that git ignores and those that appear later too. */
export class RunDiscovery implements vscode.Disposable {
  private readonly polling = new AbortController();
  private readonly subscriptions: vscode.Disposable[];
  /** The `.ulpscope/runs` folders that we know of outside the workspace's roots. */
  private readonly nests = new Set<string>();

  constructor(private readonly catalog: RunCatalog) {
    const watcher = vscode.workspace.createFileSystemWatcher(RECORDS, false, true, true);
    this.subscriptions = [
      watcher,
      watcher.onDidCreate((record) => this.found(record)),
      vscode.workspace.onDidChangeWorkspaceFolders(() => this.search()),
    ];
    void this.search();
    // Watchers miss what other hosts write to a network file system.
    void poll(POLL_MS, this.polling.signal, () => this.listDefaultFolders());
  }

  async search(): Promise<void> {
    for (const record of await vscode.workspace.findFiles(RECORDS, NEVER_RUNS)) this.found(record);
  }

  dispose(): void {
    this.polling.abort();
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private found(record: vscode.Uri): void {
    const folder = dirname(record.fsPath);
    this.catalog.addFolder(folder);
    if (dirname(folder).endsWith(RUNS_FOLDER)) this.nests.add(dirname(folder));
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
