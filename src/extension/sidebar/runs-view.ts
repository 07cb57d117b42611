import * as vscode from "vscode";
import { RUNS_FOLDER } from "../../node/run/launch";
import { type RunSource, statusOfRun, storyOfRun } from "../../node/run/source";
import { runCoverage, runProgress, runTitle } from "../../node/run/title";
import { counted } from "../../protocol/format";
import { fileName, joinParts } from "../../run/describe";
import { currentRanks, findingsOf, isError, isFault, isRunning, type Status } from "../../run/run";
import { tallyIncidents } from "../../run/tally";
import type { DebugSessions } from "../debugging/sessions";
import { type RunCatalog, startedAt } from "../runs/catalog";
import type { Focus } from "../runs/focus";
import { icon } from "./icon";

/** A run, or a part of its record that could not be read. Commands get it as their argument. */
interface Row {
  run: RunSource;
  item: vscode.TreeItem;
  children: Row[];
}

const STATUS_ICONS: Record<Status, vscode.ThemeIcon> = {
  live: icon("pulse", "charts.green"),
  stopped: icon("debug-pause", "list.warningForeground"),
  finished: icon("check"),
  killed: icon("circle-slash", "list.warningForeground"),
  silent: icon("question"),
};

export class RunsView implements vscode.TreeDataProvider<Row>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<undefined>();
  readonly onDidChangeTreeData = this.changed.event;

  private readonly view = vscode.window.createTreeView("ulpscope.runs", { treeDataProvider: this });
  private readonly subscription: vscode.Disposable;
  private rows: Row[] = [];
  private drawn = "";

  constructor(
    private readonly catalog: RunCatalog,
    private readonly sessions: DebugSessions,
    private readonly focus: Focus,
  ) {
    this.subscription = focus.onDidChange(() => this.update());
  }

  getChildren(row?: Row): Row[] {
    return row?.children ?? this.rows;
  }

  getTreeItem({ item }: Row): vscode.TreeItem {
    return item;
  }

  dispose(): void {
    vscode.Disposable.from(this.subscription, this.view, this.changed).dispose();
  }

  private update(): void {
    const { runs } = this.catalog;
    const rows = runs.map((run) => this.runRow(run, runs.length > 1));
    // A redraw takes away the tooltip and the buttons under the pointer, so it must be worth it.
    const drawn = JSON.stringify(rows, (key, value) => (key === "run" ? undefined : value));
    const sameRuns = rows.every(({ run }, index) => run === this.rows[index]?.run);
    if (drawn === this.drawn && sameRuns) return;
    this.drawn = drawn;
    this.rows = rows;
    this.changed.fire(undefined);

    const faults = runs.filter((run) => isRunning(statusOfRun(run)) && hasError(run)).length;
    const tooltip = `${counted(faults, "live run")} with a fault`;
    this.view.badge = faults > 0 ? { value: faults, tooltip } : undefined;
  }

  private runRow(run: RunSource, amongOthers: boolean): Row {
    const status = statusOfRun(run);
    const isAttached = this.sessions.of(run) !== undefined;
    const isShown = run === this.focus.shown?.run;
    const ranks = currentRanks(run.processes);
    const { incidents } = storyOfRun(run);
    const hasNamesake =
      !run.key.includes(RUNS_FOLDER) &&
      this.catalog.runs.some((it) => it !== run && runTitle(it) === runTitle(run));
    const children = problemItems(run);
    const { None, Expanded, Collapsed } = vscode.TreeItemCollapsibleState;
    const collapsibleState = children.length === 0 ? None : isShown ? Expanded : Collapsed;
    const description = joinParts([
      hasNamesake && "runDir" in run.attachTo && fileName(run.key),
      isShown && amongOthers && "shown",
      runCoverage(run),
      // The step is in the status bar. Here it would redraw the row all day.
      status === "live" ? "live" : runProgress(run),
      status === "live" && hasError(run) && "fault",
      tallyIncidents(incidents),
      isAttached && "attached",
      "url" in run.attachTo && "by address",
      ranks.length > 1 && counted(ranks.length, "rank"),
      ranks.length > 0 && clockTime(startedAt(run)),
    ]);

    const item: vscode.TreeItem = {
      // VS Code takes `collapsibleState` only from an item that it has not seen before.
      id: `${collapsibleState} ${run.key}`,
      label: runTitle(run),
      description,
      // A long name leaves no room for the description.
      tooltip: [
        ranks[0]?.start?.script,
        description,
        ranks[0]?.hasEndedBadly && ranks[0].end?.error,
        run.key,
      ]
        .filter(Boolean)
        .join("\n"),
      iconPath: statusIcon(run, status),
      contextValue: `run ${status} ${isAttached ? "attached" : "detached"}`,
      collapsibleState,
      command: { title: "Show Run", command: "ulpscope.showRun", arguments: [{ run }] },
    };
    return { run, item, children: children.map((child) => ({ run, item: child, children: [] })) };
  }
}

function hasError(run: RunSource): boolean {
  return findingsOf(run.processes).some(isError);
}

function statusIcon(run: RunSource, status: Status): vscode.ThemeIcon {
  if (run.processes.length === 0) return icon("warning", "list.warningForeground");
  if (status === "live" && hasError(run)) return icon("pulse", "list.errorForeground");
  const crashed = currentRanks(run.processes).some(({ hasEndedBadly }) => hasEndedBadly);
  const endedBadly = crashed ? !isRunning(status) : status === "finished" && hasError(run);
  if (endedBadly) return icon("error", "list.errorForeground");
  if (runCoverage(run)) return icon("eye-closed", "list.warningForeground");
  if (!isRunning(status) && currentRanks(run.processes).some(({ isCancelled }) => isCancelled)) {
    return icon("debug-stop");
  }
  // A tick would say that all went well.
  const wasWarned = status === "finished" && findingsOf(run.processes).some(isFault);
  return wasWarned ? icon("warning", "list.warningForeground") : STATUS_ICONS[status];
}

function problemItems({ problems }: RunSource): vscode.TreeItem[] {
  return problems.map(({ message }) => ({
    label: message,
    tooltip: message,
    iconPath: icon("warning", "list.warningForeground"),
  }));
}

/** "14:05" today, and "Mar 3, 14:05" on any other day. */
function clockTime(unixSeconds: number): string {
  const time = new Date(unixSeconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  const day = isToday ? {} : ({ month: "short", day: "numeric" } as const);
  return time.toLocaleString("en-US", {
    ...day,
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
}
