// The commands that write the shown run to a file.
import { join } from "node:path";
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { exportReport, exportTrace } from "../../node/run/export";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import { registerCommands } from "../commands";
import type { Focus } from "../runs/focus";
import { linkFreeText } from "../text";

export function registerExports(extensionUri: vscode.Uri, focus: Focus): vscode.Disposable[] {
  const bundles = join(extensionUri.fsPath, "dist", "webview");
  return registerCommands({
    exportReport: () =>
      exportShown(focus, "report.html", (run, path) => exportReport(run, path, bundles)),
    exportTrace: () => exportShown(focus, "trace.json", exportTrace, "Open it at ui.perfetto.dev."),
  });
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
