import type { EventOf, Frame, RunEvent } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { type Layer, LayerTree, layerTitle } from "../run/layers";
import { ProcessState } from "../run/process";
import { Stop } from "./stop/stop";

/** Takes one record's events, and makes a stop of each error and warning, as things then stood. */
export class RecordedStops {
  private readonly whole: ProcessState;
  private readonly stops: Stop[] = [];
  private steps: EventOf<"step">[] = [];
  /** A step's ranges and call stack follow its findings, so these wait for the next step. */
  private waiting: EventOf<"finding">[] = [];
  private readonly stacks = new Map<number, Frame[]>();

  constructor(id: string) {
    this.whole = new ProcessState(id);
  }

  add(event: RunEvent): void {
    if (event.type === "step") {
      if (event.step !== this.steps[0]?.step) {
        this.settle();
        this.steps = [];
      }
      this.steps.push(event);
    } else if (event.type === "finding") {
      const { severity, fromRank } = event.finding;
      const isOwnFault = severity !== "info" && fromRank === undefined;
      if (isOwnFault && this.whole.isNew(event.finding)) this.waiting.push(event);
    } else if (event.type === "stopped" && event.finding !== undefined) {
      this.stacks.set(event.finding, event.frames);
    }
    this.whole.apply(event);
  }

  finish(): Stop[] {
    this.settle();
    // A warning that came true has become its error, which is the place to look.
    return this.stops.filter(({ finding }) => finding && !this.whole.isNew(finding));
  }

  private settle(): void {
    const { start, placement, models, measures } = this.whole;
    for (const found of this.waiting.splice(0)) {
      const process = new ProcessState(this.whole.id);
      const past = [start, placement, ...models.values(), ...this.steps, ...measures.values()];
      for (const event of [...past, found]) if (event) process.apply(event);
      const { finding, seq, time } = found;
      const frames = this.stacks.get(finding.id) ?? stackOf(finding, new LayerTree(process));
      const step = finding.step ?? this.steps[0]?.step ?? 0;
      const reason = "fault";
      this.stops.push(
        new Stop(process, {
          type: "stopped",
          seq,
          time,
          reason,
          step,
          finding: finding.id,
          frames,
        }),
      );
    }
    this.stacks.clear();
  }
}

/** The module path, each layer on the line that calls the one above it. */
function stackOf(finding: Finding, layers: LayerTree): Frame[] {
  const frames: Frame[] = [];
  let { file, line } = finding;
  for (let layer: Layer | undefined = layers.named(finding); layer; layer = layer.parent) {
    const { model, module, measures, parent } = layer;
    // A ModuleList is on the path, and was never called.
    if (frames.length > 0 && parent && measures && measures.outputs.length === 0) continue;
    frames.push({ name: layerTitle(layer), model, module, file, line });
    if (measures?.file) ({ file, line } = measures);
  }
  return frames.length > 0 ? frames : [{ name: finding.op ?? finding.kind, file, line }];
}
