import * as vscode from "vscode";
import { statusOfRun } from "../../node/run/source";
import { runSummary, runTitle } from "../../node/run/title";
import type { Status } from "../../run/run";
import type { Focus } from "../runs/focus";
import { iconFreeText } from "../text";

const ICONS: Record<Status, string> = {
  live: "pulse",
  stopped: "debug-pause",
  finished: "history",
  killed: "circle-slash",
  silent: "question",
};

/** One item, for the run in focus. It is hidden while there is none. */
export function showStatus(focus: Focus): vscode.Disposable {
  const item = vscode.window.createStatusBarItem("run", vscode.StatusBarAlignment.Left);
  item.name = "Ulpscope";
  item.command = "workbench.view.extension.ulpscope";
  item.tooltip = "Show the Ulpscope sidebar";

  const update = () => {
    const run = focus.shown?.run;
    if (!run) return item.hide();
    const text = `${runTitle(run)}: ${runSummary(run)}`;
    item.text = `$(${ICONS[statusOfRun(run)]}) ${iconFreeText(text)}`;
    return item.show();
  };
  return vscode.Disposable.from(item, focus.onDidChange(update));
}
