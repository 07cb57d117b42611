import * as vscode from "vscode";
import { coverageOfRun, type RunSource, statusOfRun, storyOfRun } from "../../node/run/source";
import { openFailures } from "../../run/incidents/incident";
import { LayerTree } from "../../run/layers";
import type { ProcessState } from "../../run/process";
import {
  currentRanks,
  findingsOf,
  isError,
  isRunning,
  leadingRank,
  type RunFinding,
} from "../../run/run";
import { setContext } from "../commands";
import type { DebugSessions } from "../debugging/sessions";
import type { RunCatalog } from "./catalog";

export interface Shown {
  run: RunSource;
  /** The rank whose layers and metrics are shown. */
  process: ProcessState;
}

/** Which run the views show: the user's pick, or else the one being debugged, or else the newest. */
export class Focus implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  /** Fires whenever what the views show may have changed. */
  readonly onDidChange = this.changed.event;
  shown?: Shown;

  private picked?: string;
  /** By lane, so that the choice outlasts a restart. */
  private pickedRank?: { run: string; lane: string };
  private readonly trees = new WeakMap<ProcessState, { revision: number; tree: LayerTree }>();
  private readonly subscriptions: vscode.Disposable[];

  constructor(
    private readonly catalog: RunCatalog,
    private readonly sessions: DebugSessions,
  ) {
    this.subscriptions = [
      this.changed,
      catalog.onDidChange(() => this.update()),
      sessions.onDidStart(() => this.pick(undefined)),
      sessions.onDidEnd(() => this.update()),
    ];
  }

  /** Undefined goes back to following the newest run. */
  pick(run: RunSource | undefined): void {
    this.picked = run?.key;
    this.update();
  }

  /** Undefined goes back to following the worst rank. */
  pickRank(process: ProcessState | undefined): void {
    const run = this.shown?.run;
    this.pickedRank = run && process && { run: run.key, lane: process.lane };
    this.update();
  }

  /** The same object for as long as the layers stay the same. */
  layersOf(process: ProcessState): LayerTree {
    const cached = this.trees.get(process);
    if (cached?.revision === process.layerRevision) return cached.tree;
    const tree = new LayerTree(process);
    this.trees.set(process, { revision: process.layerRevision, tree });
    return tree;
  }

  /** Whether the finding names a layer whose tensors the trainer can still send. */
  canCheckLayerOf({ finding, process }: RunFinding): boolean {
    const isThere = this.shown !== undefined && isRunning(this.shown.run.statusOf(process));
    return isThere && this.layersOf(process).named(finding) !== undefined;
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }

  private update(): void {
    const runs = this.catalog.runs.filter(({ processes }) => processes.length > 0);
    const picked = runs.find(({ key }) => key === this.picked);
    const run =
      picked ??
      runs.find((candidate) => this.sessions.of(candidate)) ??
      runs.find((candidate) => isRunning(statusOfRun(candidate))) ??
      runs[0];
    const ranks = currentRanks(run?.processes ?? []);
    const lane = this.pickedRank?.run === run?.key ? this.pickedRank?.lane : undefined;
    const pickedRank = ranks.find((rank) => rank.lane === lane);
    const process = pickedRank ?? (run && worstRank(run));
    this.shown = run && process && { run, process };

    setContext("manyRanks", ranks.length > 1);
    setContext("picked", picked !== undefined);
    setContext("status", run ? statusOfRun(run) : "none");
    setContext("unwatched", Boolean(run && coverageOfRun(run).watched === "none"));
    setContext("attached", Boolean(run && this.sessions.of(run)));
    this.changed.fire();
  }
}

/** The rank that brought the job down, unless an error in the numbers points to a better one. */
export function worstRank(run: RunSource): ProcessState | undefined {
  const ranks = currentRanks(run.processes);
  const failures = findingsOf(ranks).some(isError) ? [] : openFailures(storyOfRun(run).incidents);
  return failures.find(({ process }) => ranks.includes(process))?.process ?? leadingRank(ranks);
}
