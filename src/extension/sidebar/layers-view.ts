import * as vscode from "vscode";
import { runTitle } from "../../node/run/title";
import { describeLane, joinParts } from "../../run/describe";
import type { Layer, LayerTree } from "../../run/layers";
import { currentRanks, gravestFirst, isFault } from "../../run/run";
import { registerCommands } from "../commands";
import type { DebugSessions } from "../debugging/sessions";
import type { Focus, Shown } from "../runs/focus";
import { pickRank } from "../runs/pick-rank";
import { layerItem, layerTooltip } from "./layer-item";

export class LayersView implements vscode.TreeDataProvider<Layer>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<undefined>();
  readonly onDidChangeTreeData = this.changed.event;

  private readonly view = vscode.window.createTreeView("ulpscope.layers", {
    treeDataProvider: this,
    showCollapseAll: true,
  });
  private readonly subscriptions: vscode.Disposable[];
  private tree?: LayerTree;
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
      ...registerCommands({ pickRank: () => pickRank(focus) }),
    ];
  }

  get selected(): Layer | undefined {
    const [layer] = this.view.selection;
    return layer && this.tree?.named(layer);
  }

  getChildren(layer?: Layer): Layer[] {
    return layer?.children ?? this.tree?.roots ?? [];
  }

  getParent({ parent }: Layer): Layer | undefined {
    return parent;
  }

  getTreeItem(layer: Layer): vscode.TreeItem {
    return layerItem(layer);
  }

  resolveTreeItem(item: vscode.TreeItem, layer: Layer): vscode.TreeItem {
    return { ...item, tooltip: layerTooltip(layer) };
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private update(): void {
    const { shown } = this.focus;
    const tree = shown && this.focus.layersOf(shown.process);
    if (tree !== this.tree) {
      this.tree = tree;
      this.changed.fire(undefined);
    }
    this.view.description = shown && describeSource(shown);
    if (shown) this.revealFault(shown);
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
    const layer = place && this.tree?.named(place);
    if (!finding || !layer) return;

    const fault = `${process.id} ${finding.id} ${finding.kind}`;
    const atStop = stopFinding !== undefined && this.sessions.of(run) !== undefined;
    const { revealed } = this;
    if (revealed?.fault === fault && (!atStop || revealed.stopStep === stop?.step)) return;
    if (!this.view.visible && !atStop) return;
    this.revealed = { fault, stopStep: atStop ? stop?.step : undefined };
    // It fails if newer measures replace the tree meanwhile. The next update tries again.
    this.view.reveal(layer, { select: true }).then(undefined, () => {
      this.revealed = undefined;
    });
  }
}

function describeSource({ run, process, isRankPicked }: Shown): string {
  const steps = [...process.measures.values()].map(({ step }) => step);
  const count = currentRanks(run.processes).length;
  // A narrow sidebar cuts off the end.
  return joinParts([
    count > 1 && `${describeLane(process)}${isRankPicked ? "" : ` (worst of ${count})`}`,
    process.layout?.sharded && "its shard",
    runTitle(run),
    steps.length > 0 && `step ${Math.max(...steps)}`,
  ]);
}
