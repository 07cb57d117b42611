import * as vscode from "vscode";
import { statusOfRun, storyOfRun } from "../../node/run/source";
import { runCoverage, runProgress, runTitle } from "../../node/run/title";
import { joinParts } from "../../run/describe";
import { findingsOf, isFault, type Status } from "../../run/run";
import { tallyFindings, tallyIncidents } from "../../run/tally";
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
    const faults = findingsOf(run.processes).filter(isFault);
    const { incidents } = storyOfRun(run);
    const text = joinParts([
      `${runTitle(run)}: ${runProgress(run)}`,
      runCoverage(run),
      tallyFindings(faults),
      tallyIncidents(incidents),
    ]);
    item.text = `$(${ICONS[statusOfRun(run)]}) ${iconFreeText(text)}`;
    return item.show();
  };
  return vscode.Disposable.from(item, focus.onDidChange(update));
}
