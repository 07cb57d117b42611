// The Timeline view, its full-size tab, and the exports.
import { join } from "node:path";
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { exportReport, exportTrace } from "../../node/run/export";
import { type RunSource, storyOfRun } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import type { PageRequest } from "../../run/pages";
import { currentRanks } from "../../run/run";
import { registerCommands, setContext } from "../commands";
import type { Focus } from "../runs/focus";
import { linkFreeText } from "../text";
import { timelinePage } from "./page-content";
import { RunPage } from "./run-page";

export function registerTimeline(
  extensionUri: vscode.Uri,
  focus: Focus,
  onRequest: (request: PageRequest) => unknown,
): vscode.Disposable[] {
  const name = "timeline";
  const page = new RunPage({ name, extensionUri, focus, onRequest, contentOf: timelinePage });
  const bundles = join(extensionUri.fsPath, "dist", "webview");
  // For one process that nothing happened to, the dashboard says it all.
  const isTelling = (run: RunSource) =>
    currentRanks(run.processes).length > 1 || storyOfRun(run).incidents.length > 0;
  return [
    vscode.window.registerWebviewViewProvider("ulpscope.timeline", page),
    focus.onDidChange(() => setContext("hasTimeline", !!focus.shown && isTelling(focus.shown.run))),
    ...registerCommands({
      openTimeline: () => page.openFullSize("ulpscope.fullTimeline", "Timeline"),
      exportReport: () =>
        exportShown(focus, "report.html", (run, path) => exportReport(run, path, bundles)),
      exportTrace: () =>
        exportShown(focus, "trace.json", exportTrace, "Open it at ui.perfetto.dev."),
    }),
  ];
}

async function exportShown(
  focus: Focus,
  suffix: string,
  write: (run: RunSource, path: string) => Promise<void>,
  hint = "It needs no other file, and no network.",
): Promise<void> {
  const run = focus.shown?.run;
  if (!run) throw new Failure("no-run", "There is no run to export. Open a run's folder first.");
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri;
  const name = `${runTitle(run).replace(/\.py$/, "")}-${suffix}`;
  const defaultUri = folder && vscode.Uri.joinPath(folder, name);
  const target = await vscode.window.showSaveDialog({ title: "Export", defaultUri });
  if (!target) return;
  await write(run, target.fsPath);
  void vscode.window.showInformationMessage(linkFreeText(`Wrote ${target.fsPath}. ${hint}`));
}
