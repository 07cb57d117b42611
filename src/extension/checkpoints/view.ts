import * as vscode from "vscode";
import { isClean } from "../../checkpoint/audit/series";
import { verdictOn } from "../../checkpoint/audit/verdict";
import type { Condition, Tracker } from "../../node/checkpoints/tracker";
import { hasLiveTensors } from "../../node/run/live-layers";
import { formatBytes } from "../../protocol/bytes";
import { counted } from "../../protocol/format";
import { joinParts } from "../../run/describe";
import type { Focus } from "../runs/focus";
import { icon } from "../sidebar/icon";
import { labelOf, outline, type Series, type Shelf } from "./shelf";

export type SeriesRow = { series: Series; checkpoint?: Tracker };
type Row = SeriesRow | "memory";

/** The Checkpoints view: the trainer's memory, the shown run's saves, and watched folders. */
export class CheckpointsView implements vscode.TreeDataProvider<Row>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<Row[] | undefined>();
  readonly onDidChangeTreeData = this.changed.event;
  private readonly subscriptions: vscode.Disposable[];
  private isLive = false;
  /** The series as they were last drawn, and each checkpoint's row with its looks. */
  private outline = "";
  private readonly drawn = new Map<SeriesRow, string>();

  constructor(
    private readonly shelf: Shelf,
    focus: Focus,
  ) {
    const view = vscode.window.createTreeView("ulpscope.checkpoints", { treeDataProvider: this });
    shelf.setVisible(view, view.visible);
    this.subscriptions = [
      view,
      this.changed,
      view.onDidChangeVisibility(({ visible }) => shelf.setVisible(view, visible)),
      shelf.onDidChange(() => this.update()),
      focus.onDidChange(() => {
        const wasLive = this.isLive;
        this.isLive = Boolean(focus.shown && hasLiveTensors(focus.shown));
        if (this.isLive !== wasLive) this.redraw();
      }),
    ];
  }

  getChildren(row?: Row): Row[] {
    if (!row)
      return [
        ...(this.isLive ? ["memory" as const] : []),
        ...this.shelf.series.map((series) => ({ series })),
      ];
    if (row === "memory" || row.checkpoint) return [];
    return row.series.checkpoints.toReversed().map((checkpoint) => ({ ...row, checkpoint }));
  }

  getTreeItem(row: Row): vscode.TreeItem {
    if (row === "memory") {
      return {
        id: row,
        label: "In memory",
        description: "the trainer's state",
        iconPath: icon("pulse"),
        command: { title: "Open", command: "ulpscope.openTrainerState" },
      };
    }
    const { series, checkpoint } = row;
    if (checkpoint) {
      const item = checkpointItem(series, checkpoint);
      this.drawn.set(row, JSON.stringify(item));
      return item;
    }
    const { checkpoints, missing } = series;
    const description = joinParts([
      (checkpoints.length > 0 || missing === 0) && counted(checkpoints.length, "checkpoint"),
      missing && `${missing} deleted or elsewhere`,
    ]);
    return {
      id: series.id,
      label: series.title,
      description,
      tooltip: series.folder ?? description,
      iconPath: icon(series.folder ? "eye" : "run"),
      contextValue: series.folder ? "series watched" : "series",
      collapsibleState: vscode.TreeItemCollapsibleState.Expanded,
    };
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  /** A row's buttons do not work while it is redrawn, so an audit redraws only what it changed. */
  private update(): void {
    if (outline(this.shelf.series) !== this.outline) {
      this.redraw();
      return;
    }
    const stale = [...this.drawn].filter(
      ([{ series, checkpoint }, looks]) =>
        checkpoint && JSON.stringify(checkpointItem(series, checkpoint)) !== looks,
    );
    if (stale.length > 0) this.changed.fire(stale.map(([row]) => row));
  }

  private redraw(): void {
    this.outline = outline(this.shelf.series);
    this.drawn.clear();
    this.changed.fire(undefined);
  }
}

function checkpointItem(series: Series, checkpoint: Tracker): vscode.TreeItem {
  const { path, condition, step, stamp } = checkpoint;
  const { words, details, iconPath } = appearanceOf(condition);
  const facts = [step !== undefined && `step ${step}`, stamp && formatBytes(stamp.bytes)];
  return {
    id: `${series.id} ${path}`,
    label: labelOf(checkpoint, series),
    description: joinParts([checkpoint === lastCleanIn(series) ? "last clean" : words, ...facts]),
    tooltip: [path, ...details].join("\n"),
    iconPath,
    contextValue: checkpoint === series.checkpoints[0] ? "checkpoint" : "checkpoint later",
    command: {
      title: "Open Checkpoint",
      command: "ulpscope.openAsCheckpoint",
      arguments: [vscode.Uri.file(path)],
    },
  };
}

/** Only if all that came after it are known to be bad, and there are some. */
function lastCleanIn({ checkpoints }: Series): Tracker | undefined {
  const isBad = ({ condition }: Tracker) =>
    condition.state === "unreadable" || (condition.state === "audited" && !isClean(condition));
  const last = checkpoints.findLast((it) => !isBad(it));
  return last?.condition.state === "audited" && last !== checkpoints.at(-1) ? last : undefined;
}

function appearanceOf(condition: Condition) {
  switch (condition.state) {
    case "writing":
      return { words: "being written", details: [], iconPath: icon("sync~spin") };
    case "unreadable":
      return {
        words: "unreadable",
        details: [condition.message],
        iconPath: icon("error", "errorForeground"),
      };
    case "audited": {
      const { tone, label, words } = verdictOn(condition.findings);
      const details = [words, ...condition.findings.map(({ message }) => message)];
      const iconPath = {
        error: icon("error", "errorForeground"),
        warning: icon("warning", "editorWarning.foreground"),
        info: icon("info"),
        ok: icon("pass", "testing.iconPassed"),
      }[tone];
      return { words: label, details, iconPath };
    }
    default:
      return { words: "not audited", details: [], iconPath: icon("save") };
  }
}
