// Stepping. The trainer is held before its update, and the user walks the step that it has just
// made. So a step can go backwards, and every layer already has its output and its gradient.
import type { At } from "../../protocol/debug-wire";
import type { CallTree, Spot } from "./call-tree";

export type Motion = "next" | "stepIn" | "stepOut" | "stepBack" | "continue" | "reverseContinue";

/** A spot in one of the step's model calls. */
export interface Position extends Spot {
  root: number;
  tree: CallTree;
}

export interface LayerHit {
  breakpoint: number;
  at: At;
}

export interface Arrival {
  /** Absent at the update, which comes after every call. */
  position?: Position;
  /** The breakpoints that are hit there. */
  breakpoints: number[];
}

export class Walk {
  position?: Position;
  /** The latest moment that the user has been shown. Stepping out goes back, and this does not. */
  private reached = [-1];

  constructor(
    private readonly roots: number,
    private readonly treeOf: (root: number) => Promise<CallTree>,
  ) {}

  async locate(at: At): Promise<Position | undefined> {
    const { root, file, line } = at;
    if (root === undefined || root >= this.roots) return undefined;
    const tree = await this.treeOf(root);
    const index = at.module === undefined ? tree.calls[0] && 0 : tree.find(at);
    if (index === undefined) return undefined;
    return { root, tree, index, line: file && line ? { file, line } : undefined };
  }

  /** Puts the user there, with the hits before it behind them. */
  jump(position: Position | undefined): void {
    this.position = position;
    this.reached = momentOf(position);
  }

  /** Goes to `at`, or to a breakpoint on the way there. Those after it are still ahead. */
  async runTo(at: At, hits: readonly LayerHit[]): Promise<Arrival> {
    const goal = await this.locate(at);
    const hit = await this.firstHit(hits, momentOf(goal));
    return this.arrive(hit ? hit.position : goal, hit?.breakpoints);
  }

  /** Undefined if the motion leaves this training step. */
  async move(motion: Motion, hits: readonly LayerHit[]): Promise<Arrival | undefined> {
    const { position } = this;
    if (motion === "stepBack") return this.arrive(await this.previous(position));
    if (motion === "reverseContinue") {
      const earlier = await this.lastHitBefore(hits, momentOf(position));
      return this.arrive(earlier?.position ?? (await this.call(0, 0)), earlier?.breakpoints);
    }
    if (motion !== "continue" && !position) return undefined;

    const goal = position && (await this.goalOf(motion, position));
    // On the way out, the rest of the layer is passed too.
    const passed = motion === "stepOut" && position && goal ? endOf(goal) : momentOf(goal);
    const hit = await this.firstHit(hits, passed);
    if (hit) return this.arrive(hit.position, hit.breakpoints);
    if (motion === "continue") return undefined;
    this.position = goal;
    if (compare(passed, this.reached) > 0) this.reached = passed;
    return { position: goal, breakpoints: [] };
  }

  private arrive(position: Position | undefined, breakpoints: number[] = []): Arrival {
    this.jump(position);
    return { position, breakpoints };
  }

  private async goalOf(motion: Motion, from: Position): Promise<Position | undefined> {
    const { root, tree, index, line } = from;
    switch (motion) {
      case "stepIn":
        return this.call(root, line ? tree.firstFrom(index, line.line) : index + 1);
      case "next":
        return this.call(root, line ? tree.firstFrom(index, line.line + 1) : tree.end(index));
      case "stepOut":
        return this.call(root, tree.calls[index]?.parent ?? tree.end(index));
      default:
        return undefined;
    }
  }

  /** The call before at the same level, or else the caller. */
  private async previous(from: Position | undefined): Promise<Position | undefined> {
    if (!from) return this.call(Math.max(0, this.roots - 1), 0);
    const { root, tree, index, line } = from;
    const parent = line ? index : tree.calls[index]?.parent;
    const before = line ? tree.firstFrom(index, line.line) : index;
    const sibling = tree.calls.slice(0, before).findLastIndex((call) => call.parent === parent);
    if (sibling < 0 && parent === undefined) return this.call(Math.max(0, root - 1), 0);
    return this.call(root, sibling < 0 ? (parent ?? 0) : sibling);
  }

  /** Past the end of one model call is the start of the next, and past the last the update. */
  private async call(root: number, index: number): Promise<Position | undefined> {
    if (root >= this.roots) return undefined;
    const tree = await this.treeOf(root);
    return index < tree.calls.length ? { root, tree, index } : this.call(root + 1, 0);
  }

  private async firstHit(hits: readonly LayerHit[], until: number[]) {
    // A model call at a time, since each costs a replay.
    for (let root = Math.max(0, this.reached[0] ?? 0); root < this.roots; root++) {
      if (root > (until[0] ?? 0)) break;
      const found = (await this.hitsIn(root, hits)).find(
        ({ moment }) => compare(moment, this.reached) > 0 && compare(moment, until) <= 0,
      );
      if (found) return found;
    }
    return undefined;
  }

  private async lastHitBefore(hits: readonly LayerHit[], now: number[]) {
    for (let root = Math.min(this.roots - 1, now[0] ?? 0); root >= 0; root--) {
      const found = (await this.hitsIn(root, hits)).findLast((it) => compare(it.moment, now) < 0);
      if (found) return found;
    }
    return undefined;
  }

  /** In order, with the breakpoints that share a spot together. */
  private async hitsIn(root: number, hits: readonly LayerHit[]) {
    const spots = new Map<
      string,
      { position: Position; moment: number[]; breakpoints: number[] }
    >();
    for (const { breakpoint, at } of hits.filter((hit) => hit.at.root === root)) {
      const position = await this.locate(at);
      if (!position) continue;
      const moment = momentOf(position);
      const spot = spots.get(String(moment)) ?? { position, moment, breakpoints: [] };
      if (!spot.breakpoints.includes(breakpoint)) spot.breakpoints.push(breakpoint);
      spots.set(String(moment), spot);
    }
    return [...spots.values()].sort((a, b) => compare(a.moment, b.moment));
  }
}

function momentOf(position: Position | undefined): number[] {
  return position ? [position.root, ...position.tree.order(position)] : [Infinity];
}

/** Stepping out to a caller shows it as finished. */
function endOf({ root, tree, index }: Position): number[] {
  return [root, tree.end(index) - 0.5, -index, Infinity];
}

function compare(a: number[], b: number[]): number {
  const index = a.findIndex((part, at) => part !== b[at]);
  return index < 0 ? 0 : Math.sign((a[index] ?? 0) - (b[index] ?? 0));
}
