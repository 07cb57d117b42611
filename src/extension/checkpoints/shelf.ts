import { stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { setTimeout as delay } from "node:timers/promises";
import * as vscode from "vscode";
import { inOrderOfSaving, isClean } from "../../checkpoint/audit/series";
import { findCheckpoints } from "../../node/checkpoints/audit";
import { RunSaves, type Saved } from "../../node/checkpoints/run-saves";
import type { WorkOptions } from "../../node/checkpoints/scan";
import { isSettled, SETTLED_MS } from "../../node/checkpoints/stamp";
import { Tracker } from "../../node/checkpoints/tracker";
import { poll } from "../../node/run/poll";
import type { RunSource } from "../../node/run/source";
import { runTitle } from "../../node/run/title";
import type { Focus } from "../runs/focus";
import { locateSaves, savesOf } from "./saves";
import { checkpointSettings } from "./sources";

const POLL_MS = 1000;
/** A folder's own time does not tell of changes further down, so it is searched this often too. */
const SEARCH_MS = 10_000;
/** Older checkpoints seldom change, and are looked at on every tenth poll. */
const RECENT = 4;
const IDLE_POLLS = 10;
const WATCHED = "watchedCheckpointFolders";

/** A run's saves, or a watched folder. */
export interface Series {
  id: string;
  title: string;
  folder?: string;
  /** Oldest first. */
  checkpoints: Tracker[];
  /** How many more the run saved, which were deleted or are on another machine. */
  missing: number;
}

/** The checkpoints that the window follows, and what is known of each. */
export class Shelf implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChange = this.changed.event;
  series: Series[] = [];

  /** The visible views that show it. Nothing is read while nobody can see the result. */
  private readonly viewers = new Set<object>();
  private shownRun?: {
    run: RunSource;
    saves: RunSaves;
    count?: number;
    saved?: Saved;
    /** For a while after a save goes missing, each poll asks for it again. */
    asksUntil?: number;
  };
  private trackers = new Map<string, Tracker>();
  private readonly searches = new Map<string, { at: number; modified?: number; paths: string[] }>();
  private readonly following = new AbortController();
  private polls = 0;

  constructor(
    private readonly focus: Focus,
    private readonly memory: vscode.Memento,
  ) {
    const { signal } = this.following;
    // Two loops, so that a long audit does not keep a new save from showing.
    void poll(POLL_MS, signal, async () => this.isActive && this.look());
    void poll(POLL_MS / 2, signal, async () => this.isActive && this.judgeNewest({ signal }));
  }

  private get isActive(): boolean {
    return this.viewers.size > 0;
  }

  setVisible(viewer: object, isVisible: boolean): void {
    if (isVisible) this.viewers.add(viewer);
    else this.viewers.delete(viewer);
    // Any checkpoint may have changed meanwhile, so the next poll looks at them all.
    this.polls = 0;
  }

  get folders(): string[] {
    return this.memory.get<string[]>(WATCHED, []);
  }

  async setWatched(folder: string, isWatched: boolean): Promise<void> {
    const others = this.folders.filter((it) => it !== folder);
    await this.memory.update(WATCHED, isWatched ? [...others, folder] : others);
    await this.look();
  }

  /** Audits from the newest back, whatever their size, until one is clean. */
  async findLastClean({ checkpoints }: Series, options: WorkOptions): Promise<Tracker | undefined> {
    for (const tracker of checkpoints.toReversed()) {
      await tracker.look();
      // One that was saved a moment ago is not judged yet, and may well be the clean one.
      if (tracker.stamp && !isSettled(tracker.stamp)) {
        await delay(SETTLED_MS + 100);
        await tracker.look();
      }
      await tracker.judge({ dtype: checkpointSettings().dtype }, Infinity, options);
      this.changed.fire();
      if (options.signal?.aborted) return undefined;
      if (tracker.condition.state === "audited" && isClean(tracker.condition)) return tracker;
    }
    return undefined;
  }

  dispose(): void {
    this.following.abort();
    this.changed.dispose();
  }

  async look(): Promise<void> {
    const recent = new Set(this.series.flatMap(({ checkpoints }) => checkpoints.slice(-RECENT)));
    const looksAtAll = this.polls++ % IDLE_POLLS === 0;
    const due = [...this.trackers.values()].filter(
      (it) => looksAtAll || recent.has(it) || ["unknown", "writing"].includes(it.condition.state),
    );
    const changes = await Promise.all(due.map((tracker) => tracker.look()));

    const mayHaveMoved = looksAtAll || changes.includes(true) || due.some((it) => !it.stamp);
    const lists = [
      ...(await this.savesOfShownRun(mayHaveMoved)),
      ...(await Promise.all(
        this.folders.map(async (folder) => ({
          id: `folder ${folder}`,
          title: basename(folder),
          folder,
          paths: await this.search(folder),
          missing: 0,
        })),
      )),
    ];
    const known = this.trackers;
    const paths = new Set(lists.flatMap((list) => list.paths));
    this.trackers = new Map([...paths].map((path) => [path, known.get(path) ?? new Tracker(path)]));
    const added = [...this.trackers.values()].filter(({ path }) => !known.has(path));
    await Promise.all(added.map((tracker) => tracker.look()));

    const before = outline(this.series);
    this.series = lists.map(({ paths: own, ...series }) => {
      const present = own
        .flatMap((path) => this.trackers.get(path) ?? [])
        .flatMap((tracker) =>
          tracker.stamp
            ? { tracker, path: tracker.path, step: tracker.step, modified: tracker.stamp.modified }
            : [],
        );
      // A run's saves are in order already.
      return {
        ...series,
        checkpoints: (series.folder ? inOrderOfSaving(present) : present).map((it) => it.tracker),
      };
    });
    if (changes.includes(true) || outline(this.series) !== before) this.changed.fire();
  }

  private async savesOfShownRun(mayHaveMoved: boolean) {
    const run = this.focus.shown?.run;
    const count = run ? savesOf(run).length : 0;
    if (!run || count === 0) return [];
    if (this.shownRun?.run !== run) this.shownRun = { run, saves: new RunSaves() };
    const shown = this.shownRun;
    const isAsking = Date.now() < (shown.asksUntil ?? 0);
    if (!shown.saved || mayHaveMoved || isAsking || count !== shown.count) {
      const saved = await locateSaves(run, shown.saves, this.folders);
      if (saved.missing > (shown.saved?.missing ?? 0)) shown.asksUntil = Date.now() + SEARCH_MS;
      shown.saved = saved;
      shown.count = count;
    }
    const { checkpoints, missing } = shown.saved;
    const paths = checkpoints.map(({ path }) => path);
    return [{ id: run.key, title: runTitle(run), folder: undefined, paths, missing }];
  }

  private async search(folder: string): Promise<string[]> {
    const last = this.searches.get(folder);
    const modified = (await stat(folder).catch(() => undefined))?.mtimeMs;
    // A new subfolder is empty at first, and fills without its parent's time changing.
    const isFresh = modified !== undefined && Math.abs(Date.now() - modified) < SEARCH_MS;
    if (last && last.modified === modified && !isFresh && Date.now() - last.at < SEARCH_MS)
      return last.paths;
    const paths = await findCheckpoints(folder).catch(() => []);
    this.searches.set(folder, { at: Date.now(), modified, paths });
    return paths;
  }

  private async judgeNewest(options: WorkOptions): Promise<void> {
    const { dtype, auditBytes } = checkpointSettings();
    for (const tracker of this.series.flatMap(({ checkpoints }) => checkpoints.toReversed())) {
      if (this.isActive && (await tracker.judge({ dtype }, auditBytes, options)))
        this.changed.fire();
    }
  }
}

export const outline = (all: Series[]) =>
  all
    .map(({ id, title, missing, checkpoints }) => [
      id,
      title,
      missing,
      ...checkpoints.map((it) => it.path),
    ])
    .join();

/** Short, but not `model.safetensors` for every one of them. */
export function labelOf({ path }: Tracker, { checkpoints }: Series): string {
  const name = basename(path);
  const isShared = checkpoints.some(
    (other) => other.path !== path && basename(other.path) === name,
  );
  return isShared ? join(basename(dirname(path)), name) : name;
}
