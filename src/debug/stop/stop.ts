import { Failure } from "../../failure";
import type { ProbeClient } from "../../node/run/client";
import type { Activations, At } from "../../protocol/debug-wire";
import type { EventOf, Frame } from "../../protocol/events";
import type { Finding } from "../../protocol/finding";
import type { Result } from "../../protocol/wire";
import { describeKind, describeOrigin, joinParts } from "../../run/describe";
import { LayerTree } from "../../run/layers";
import type { ProcessState } from "../../run/process";
import { CallTree } from "./call-tree";
import { type Arrival, type LayerHit, type Motion, Walk } from "./walk";

export interface StopFrame extends Frame {
  at: At;
  /** Of this very call, where a layer's measures sum up all of its calls. */
  activations?: Activations;
}

/** Why the editor is shown a stop, in the terms of a `stopped` event. */
export interface Cause {
  reason: "exception" | "breakpoint" | "function breakpoint" | "step" | "pause";
  description: string;
  /** For the exception widget. */
  title?: string;
  text?: string;
  breakpoints?: number[];
  /** It is held only for another rank's sake, which should have the focus. */
  isBystander?: boolean;
}

/** Where to be after a step that ran the trainer on: at a call, or with `{}` at the update. */
export type Landing = At;

const TITLES: Record<string, string> = { skipped: "skipped step", spike: "loss spike" };
const NOTHING_KNOWN: Result<"stop"> = { roots: 0, hits: [], harmful: false, update: [] };

/** One thread's stop: the step that it is held at, and where in that step the user is. */
export class Stop {
  cause: Cause;
  readonly layers: LayerTree;
  /** False for a rank that only shows as stopped: it is behind a collective, or out of reach. */
  answers = false;
  private facts = NOTHING_KNOWN;
  private walk?: Walk;
  /** False while the frames are those of the event. */
  private hasMoved = false;
  private readonly trees = new Map<number, Promise<CallTree>>();

  /** Without `connection` the stop is in a record, or in a rank that is gone. */
  constructor(
    readonly process: ProcessState,
    readonly event: EventOf<"stopped">,
    private readonly connection?: () => ProbeClient,
  ) {
    this.layers = new LayerTree(process);
    this.cause = { reason: "pause", description: `Paused at step ${event.step}` };
  }

  /** Unlike the step, which a rollback brings again, this names one stop. */
  get id(): string {
    return `${this.process.id} ${this.event.seq}`;
  }

  get finding(): Finding | undefined {
    return this.process.findings.get(this.event.finding ?? -1)?.finding;
  }

  get scaler(): Result<"stop">["scaler"] {
    return this.facts.scaler;
  }

  get isLive(): boolean {
    return this.connection !== undefined;
  }

  get client(): ProbeClient {
    if (this.connection) return this.connection();
    const message = "This needs the running trainer, and a record has only the ranges of tensors.";
    throw new Failure("read-only", `${message} Run the script again to do that.`);
  }

  /** Settles the cause, and where the user starts. */
  async begin(landing?: Landing): Promise<this> {
    await this.refresh();
    const { finding, event } = this;
    const hits = this.facts.hits.filter(({ at }) => !at);
    const title = finding ? describeKind(finding) : hits[0] && TITLES[event.reason];
    if (title) {
      this.cause = {
        reason: "exception",
        description: `Paused on ${title} at step ${event.step}`,
        title: joinParts([
          title,
          finding && !this.recurredIn
            ? describeOrigin(finding, this.process)
            : `step ${event.step}`,
        ]),
        text: finding ? this.history(finding) + finding.message : hits[0]?.message,
        breakpoints: hits.map(({ breakpoint }) => breakpoint),
        isBystander: finding?.fromRank !== undefined,
      };
      return this;
    }
    const arrival = landing
      ? await this.walker().runTo(landing, this.hits)
      : this.facts.hits.length > 0 && (await this.walker().move("continue", this.hits));
    if (arrival) this.show(arrival);
    else this.cause.isBystander = event.reason === "peer";
    return this;
  }

  /** False if the motion leaves this training step. */
  async move(motion: Motion): Promise<boolean> {
    await this.refresh();
    const walk = this.walker();
    if (!this.hasMoved && motion !== "continue") {
      const start = await this.startingPosition();
      if (start) walk.jump(start);
    }
    const arrival = await walk.move(motion, this.hits);
    if (arrival) this.show(arrival);
    return arrival !== undefined;
  }

  /** Innermost first. There is always one, since variables hang from a frame. */
  frames(): StopFrame[] {
    const position = this.hasMoved ? this.walk?.position : undefined;
    if (position) {
      return position.tree.frames(position).map(({ frame, call }) => ({
        ...frame,
        at: { ...placeOf(frame), root: position.root, nth: call?.nth },
        activations: call,
      }));
    }
    const frames = this.hasMoved ? this.facts.update : this.event.frames;
    const shown = frames.length > 0 ? frames : [{ name: `step ${this.event.step}` }];
    return shown.map((frame) => ({
      ...frame,
      at: { ...placeOf(frame), root: this.facts.suspect },
    }));
  }

  /** How to find the user's place again, on another step. */
  async landingHere(): Promise<Landing> {
    const position = this.hasMoved ? this.walk?.position : await this.startingPosition();
    const call = position?.tree.calls[position.index];
    if (!position || !call) return {};
    const { model, module, nth } = call;
    return { root: position.root, model, module, nth, ...position.line };
  }

  /** Whether going on would write NaN or Inf into the weights. */
  async isHarmful(): Promise<boolean> {
    await this.refresh();
    return this.facts.harmful;
  }

  /** A finding tells of its first time. One cause may come back in another layer. */
  private get recurredIn(): string | undefined {
    const { finding, event } = this;
    const module = event.frames[0]?.module;
    const isLater = event.reason === "fault" && event.step > (finding?.step ?? event.step);
    return isLater && module && finding?.otherModules?.includes(module) ? module : undefined;
  }

  private history({ step }: Finding): string {
    const { recurredIn, event } = this;
    if (step === undefined || step >= event.step) return "";
    const again = recurredIn ? `It is back at step ${event.step}, in ${recurredIn}. ` : "";
    return `${again}It began at step ${step}: `;
  }

  private get hits(): LayerHit[] {
    return this.facts.hits.flatMap(({ breakpoint, at }) => (at ? { breakpoint, at } : []));
  }

  /** A rank that is relayed from its record has no more to say. */
  private async refresh(): Promise<void> {
    const answer = await this.connection?.()
      .request("stop", {})
      .catch(() => undefined);
    this.answers = answer !== undefined;
    this.facts = answer ?? { ...NOTHING_KNOWN, roots: this.layers.roots.length };
  }

  private walker(): Walk {
    this.walk ??= new Walk(this.facts.roots, (root) => {
      const tree = this.trees.get(root) ?? this.loadTree(root);
      this.trees.set(root, tree);
      return tree;
    });
    return this.walk;
  }

  private async loadTree(root: number): Promise<CallTree> {
    try {
      const { calls, script } = await this.client.request("calls", { root });
      return new CallTree(calls, script);
    } catch {
      const models = this.layers.roots;
      const model = models[root] ?? models.at(-1);
      const script = this.event.frames.filter((frame) => frame.model === undefined);
      return model ? CallTree.fromMeasures(model, script) : new CallTree([], script);
    }
  }

  /** A fault's top frame is a call if it is on the calling line, and else a line inside one. */
  private async startingPosition() {
    const [top] = this.event.frames;
    if (top?.module === undefined) return undefined;
    const roots = [this.facts.suspect ?? [], ...Array(this.facts.roots).keys()].flat();
    for (const root of roots) {
      const found = await this.walker().locate({ ...placeOf(top), root });
      if (!found) continue;
      const isCallingLine = found.tree.calls[found.index]?.line === top.line;
      return isCallingLine ? { ...found, line: undefined } : found;
    }
    return undefined;
  }

  private show({ position, breakpoints }: Arrival): void {
    this.hasMoved = true;
    const where = position ? `in ${this.frames()[0]?.name}` : "before the update";
    const kind = position?.line ? "breakpoint" : "function breakpoint";
    this.cause = {
      reason: breakpoints.length > 0 ? kind : "step",
      description: `Paused ${where} at step ${this.event.step}`,
      breakpoints,
    };
  }
}

function placeOf({ model, module, file, line }: Frame): At {
  return { model, module, file, line };
}
