// The things that Ulpscope does without being asked.
import { existsSync } from "node:fs";
import { join } from "node:path";
import * as vscode from "vscode";
import { LAUNCH_LOG } from "../../node/run/launch";
import { type RunSource, statusOfRun } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import type { ProcessState } from "../../run/process";
import { findingsOf, isError, isRunning, passedWithoutStop, startTime } from "../../run/run";
import { showingFailure, showSidebar } from "../commands";
import type { LaunchedRuns } from "../debugging/launched-runs";
import type { DebugSessions } from "../debugging/sessions";
import { linkFreeText } from "../text";
import type { RunCatalog } from "./catalog";
import type { Focus } from "./focus";

const settings = () => vscode.workspace.getConfiguration("ulpscope");

/** Attaches, once, to each trainer that `--wait` holds for an editor. */
export function attachToWaitingRuns(
  catalog: RunCatalog,
  sessions: DebugSessions,
): vscode.Disposable {
  const handled = new WeakSet<ProcessState>();
  const look = () => {
    if (!vscode.workspace.isTrusted || !settings().get("attachWhenWaiting")) return;
    for (const run of catalog.runs) {
      const waiting = run.processes.filter(
        (process) =>
          process.stop?.reason === "entry" &&
          run.statusOf(process) === "stopped" &&
          !handled.has(process),
      );
      for (const process of waiting) handled.add(process);
      // Whoever launched a run attaches to it, be that another window or another editor.
      if (waiting.length === 0 || existsSync(join(run.key, LAUNCH_LOG))) continue;
      void showingFailure(() => Promise.all([showSidebar(), sessions.attach(run)]));
    }
  };
  return vscode.Disposable.from(
    catalog.onDidChange(look),
    vscode.workspace.onDidGrantWorkspaceTrust(look),
    vscode.workspace.onDidChangeConfiguration(look),
  );
}

/** One notification a run, for its first error that is not old news and that no stop has shown. */
export function notifyOfFaults(
  catalog: RunCatalog,
  sessions: DebugSessions,
  launchedRuns: LaunchedRuns,
  focus: Focus,
): vscode.Disposable {
  // A folder may be used again, so a run is known here by its first process.
  const seenRunning = new WeakSet<ProcessState>();
  const debugged = new WeakSet<ProcessState>();
  const settled = new WeakSet<ProcessState>();
  return catalog.onDidChange(() => {
    for (const run of catalog.runs) {
      const [first] = run.processes.toSorted((a, b) => startTime(a) - startTime(b));
      if (!first) continue;
      if (isRunning(statusOfRun(run))) seenRunning.add(first);
      if (sessions.of(run) || launchedRuns.earlier.has(first.id)) debugged.add(first);
      if (!seenRunning.has(first) || settled.has(first)) continue;
      const errors = findingsOf(run.processes).filter(isError);
      const fault = debugged.has(first) ? errors.find(passedWithoutStop) : errors[0];
      if (!fault) continue;
      settled.add(first);
      if (settings().get("notifyOnFault")) void notify(run, fault.finding.message, focus);
    }
  });
}

async function notify(run: RunSource, message: string, focus: Focus): Promise<void> {
  const text = linkFreeText(`${runTitle(run)}: ${message}`);
  const choice = await vscode.window.showWarningMessage(text, "Show Run", "Don't Show Again");
  if (choice === "Show Run") {
    focus.pick(run);
    await vscode.commands.executeCommand("ulpscope.overview.focus");
  } else if (choice === "Don't Show Again") {
    await settings().update("notifyOnFault", false, vscode.ConfigurationTarget.Global);
  }
}
