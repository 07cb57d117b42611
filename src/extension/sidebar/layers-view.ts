import * as vscode from "vscode";
import { storyOfRun } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import { hasUnwatchedSteps } from "../../run/coverage";
import { describeLaneAmong, joinParts } from "../../run/describe";
import { openFailures } from "../../run/incidents/incident";
import { type Layer, type LayerTree, matchesGlob } from "../../run/layers";
import { currentRanks, gravestFirst, isFault, startTime } from "../../run/run";
import { registerCommands } from "../commands";
import { layerBreakpoints } from "../debugging/layer-breakpoints";
import type { DebugSessions } from "../debugging/sessions";
import type { Focus, Shown } from "../runs/focus";
import { pickRank } from "../runs/pick-rank";
import { layerItem, layerTooltip } from "./layer-item";

/** VS Code keeps a row's hover until the row is redrawn, and a redraw closes the hover. */
const HOVER_KEPT_MS = 15_000;

/**
 * A redraw takes away the hover and the buttons under the pointer. So VS Code keeps the layers of
 * the tree that it was first given, and new measures redraw only the rows whose looks they change.
 */
export class LayersView implements vscode.TreeDataProvider<Layer>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<Layer[] | undefined>();
  readonly onDidChangeTreeData = this.changed.event;

  private readonly view = vscode.window.createTreeView("ulpscope.layers", {
    treeDataProvider: this,
    showCollapseAll: true,
  });
  private readonly subscriptions: vscode.Disposable[];
  /** With the latest measures. */
  private tree?: LayerTree;
  /** The tree whose layers VS Code holds, and the `model` events that it was made from. */
  private outline: { tree?: LayerTree; models: object[] } = { models: [] };
  private readonly looks = new Map<Layer, string>();
  /** Each row that has a hover, with the layer that the hover describes. */
  private readonly hovers = new Map<Layer, Layer>();
  private hoveredAt = 0;
  private doubt?: string;
  /** A fault is revealed once, and again at each stop, so as not to fight the user over it. */
  private revealed?: { fault: string; stopStep?: number };

  constructor(
    private readonly sessions: DebugSessions,
    private readonly focus: Focus,
  ) {
    this.subscriptions = [
      this.changed,
      this.view,
      focus.onDidChange(() => this.update()),
      this.view.onDidChangeVisibility(() => this.update()),
      vscode.debug.onDidChangeBreakpoints(() => {
        const stale = this.staleRows();
        if (stale.length > 0) this.changed.fire(stale);
      }),
      ...registerCommands({ pickRank: () => pickRank(focus) }),
    ];
  }

  get selected(): Layer | undefined {
    const [layer] = this.view.selection;
    return layer && this.latest(layer);
  }

  /** A row's layer, with its latest measures. */
  latest(layer: Layer): Layer {
    return this.tree?.named(layer) ?? layer;
  }

  getChildren(layer?: Layer): Layer[] {
    return layer?.children ?? this.outline.tree?.roots ?? [];
  }

  getParent({ parent }: Layer): Layer | undefined {
    return parent;
  }

  getTreeItem(layer: Layer): vscode.TreeItem {
    const item = this.itemOf(layer);
    this.looks.set(layer, JSON.stringify(item));
    this.hovers.delete(layer);
    return item;
  }

  resolveTreeItem(item: vscode.TreeItem, layer: Layer): vscode.TreeItem {
    const latest = this.latest(layer);
    this.hovers.set(layer, latest);
    this.hoveredAt = Date.now();
    return { ...item, tooltip: layerTooltip(latest) };
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private update(): void {
    const { shown } = this.focus;
    const tree = shown && this.focus.layersOf(shown.process);
    const models = [...(shown?.process.models.values() ?? [])];
    const drawn = this.outline.models;
    const doubt = shown && describeDoubt(shown);
    const isRemeasured = tree !== this.tree || doubt !== this.doubt;
    this.tree = tree;
    this.doubt = doubt;
    // A message would take the place of the empty view's own advice.
    this.view.message = models.length > 0 ? doubt : undefined;
    if (models.length !== drawn.length || models.some((model, at) => model !== drawn[at])) {
      this.outline = { tree, models };
      this.looks.clear();
      this.hovers.clear();
      this.revealed = undefined;
      this.changed.fire(undefined);
    } else if (shown) {
      const stale = [...(isRemeasured ? this.staleRows() : []), ...this.staleHovers(shown)];
      if (stale.length > 0) this.changed.fire(stale);
    }
    this.view.description = shown && describeSource(shown);
    if (shown) this.revealFault(shown);
  }

  private itemOf(layer: Layer): vscode.TreeItem {
    const hasBreakpoint = layerBreakpoints().some((glob) => matchesGlob(layer, glob));
    return layerItem(this.latest(layer), { isInDoubt: this.doubt !== undefined, hasBreakpoint });
  }

  private staleRows(): Layer[] {
    return [...this.looks]
      .filter(([layer, looks]) => JSON.stringify(this.itemOf(layer)) !== looks)
      .map(([layer]) => layer);
  }

  /** While the run goes on, a hover names its step and may lag. At a stop it must not. */
  private staleHovers({ run, process }: Shown): Layer[] {
    const mayBeOpen = Date.now() - this.hoveredAt < HOVER_KEPT_MS;
    if (mayBeOpen && run.statusOf(process) === "live") return [];
    return [...this.hovers].filter(([row, told]) => told !== this.latest(row)).map(([row]) => row);
  }

  /** At a stop of our own debugger, this also brings the view forward. */
  private revealFault({ run, process }: Shown): void {
    const { stopFinding } = process;
    const faults = gravestFirst([process]).filter(isFault);
    const finding = stopFinding ?? faults.find((it) => this.tree?.named(it.finding))?.finding;
    // A cause that stops the run again may lie in another layer this time.
    const stop = stopFinding && process.stop;
    const latest = stop && stop.step !== finding?.step ? stop.frames[0] : undefined;
    const place = latest?.module === undefined ? finding : latest;
    const layer = place && this.outline.tree?.named(place);
    if (!finding || !layer) return;

    const fault = `${process.id} ${finding.id} ${finding.kind}`;
    const atStop = stopFinding !== undefined && this.sessions.of(run) !== undefined;
    const { revealed } = this;
    if (revealed?.fault === fault && (!atStop || revealed.stopStep === stop?.step)) return;
    if (!this.view.visible && !atStop) return;
    this.revealed = { fault, stopStep: atStop ? stop?.step : undefined };
    // It fails if its row is redrawn meanwhile. The next update tries again.
    this.view.reveal(layer, { select: true }).then(undefined, () => {
      this.revealed = undefined;
    });
  }
}

/** Why the layers' latest measures may not show their health. */
function describeDoubt({ run, process }: Shown): string | undefined {
  const failure = openFailures(storyOfRun(run).incidents).findLast(
    (it) => it.process.replica === process.replica && startTime(process) <= it.process.latestTime,
  );
  if (failure) {
    return `Measured before ${process.worldSize > 1 ? `rank ${failure.rank}` : "the job"} failed.`;
  }
  return hasUnwatchedSteps(process)
    ? "Some steps were not watched. The overview says why."
    : undefined;
}

function describeSource({ run, process }: Shown): string {
  const steps = [...process.measures.values()].map(({ step }) => step);
  // A narrow sidebar cuts off the end.
  return joinParts([
    describeLaneAmong(process, currentRanks(run.processes)),
    process.layout?.sharded && "its shard",
    runTitle(run),
    steps.length > 0 && `step ${Math.max(...steps)}`,
  ]);
}
