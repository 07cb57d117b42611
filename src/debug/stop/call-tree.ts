import type { At, LayerCall } from "../../protocol/debug-wire";
import type { Frame } from "../../protocol/events";
import type { TensorSummary } from "../../protocol/tensor-summary";
import { type Layer, layerTitle } from "../../run/layers";

/** A call or, with `line`, a line of that call's own `forward`. */
export interface Spot {
  index: number;
  line?: { file: string; line: number };
}

/** The layer calls of one model call, in the order they began. */
export class CallTree {
  /** For each call, the index of the first call that is not inside it. */
  private readonly ends: number[];

  constructor(
    readonly calls: readonly LayerCall[],
    /** The functions of the script that called the model, innermost first. */
    private readonly script: readonly Frame[],
  ) {
    this.ends = calls.map((_, index) => index + 1);
    for (let index = calls.length - 1; index >= 0; index--) {
      const parent = calls[index]?.parent;
      if (parent !== undefined) this.ends[parent] = Math.max(this.end(parent), this.end(index));
    }
  }

  /**
   * Where no replay can be had. Each layer appears once, and siblings go by the lines that call
   * them, so the order is only a guess.
   */
  static fromMeasures(model: Layer, script: readonly Frame[]): CallTree {
    const calls: LayerCall[] = [];
    const add = (layer: Layer, parent?: number) => {
      const { inputs = [], outputs = [], outputGradient, file, line } = layer.measures ?? {};
      const { model, module } = layer;
      const call = { model, module, nth: 0, parent, file, line, inputs, outputs, outputGradient };
      const index = calls.push(call) - 1;
      const lineOf = ({ measures }: Layer) => measures?.line ?? 0;
      const inner = calledChildren(layer).sort((a, b) => lineOf(a) - lineOf(b));
      for (const child of inner) add(child, index);
    };
    add(model);
    return new CallTree(calls, script);
  }

  end(index: number): number {
    return this.ends[index] ?? this.calls.length;
  }

  /** Without `nth`, the layer's first call to fail, or else its first. */
  find({ model, module, nth }: At): number | undefined {
    const own = [...this.calls.entries()].filter(
      ([, call]) => call.model === model && call.module === module,
    );
    const isMeant = (call: LayerCall) =>
      nth === undefined ? call.outputs.some(isNonFinite) : call.nth === nth;
    return (own.find(([, call]) => isMeant(call)) ?? own[0])?.[0];
  }

  /** The first call that is made on the line or after it, be that inside the layer or past it. */
  firstFrom(index: number, line: number): number {
    for (let child = index + 1; child < this.end(index); child = this.end(child)) {
      if ((this.calls[child]?.line ?? 0) >= line) return child;
    }
    return this.end(index);
  }

  /** Sorts spots by when they were reached. A line comes just before the next call. */
  order({ index, line }: Spot): number[] {
    return line ? [this.firstFrom(index, line.line) - 0.5, -index, line.line] : [index];
  }

  /** Innermost first. A call is on the line that makes it, and so is its caller. */
  frames({ index, line }: Spot): { frame: Frame; call?: LayerCall }[] {
    const frames: { frame: Frame; call?: LayerCall }[] = [];
    const siteOf = (call?: LayerCall) => (call?.file ? call : this.script[0]);
    let site = line ?? siteOf(this.calls[index]);
    for (let call = this.calls[index]; call; call = this.calls[call.parent ?? -1]) {
      const { model, module } = call;
      const frame = { name: layerTitle(call), model, module, file: site?.file, line: site?.line };
      frames.push({ frame, call });
      site = siteOf(call);
    }
    return [...frames, ...this.script.map((frame) => ({ frame }))];
  }
}

/** A ModuleList is never called, so its items stand for it. */
function calledChildren({ children }: Layer): Layer[] {
  const wasCalled = ({ measures }: Layer) => measures?.inputs.length || measures?.outputs.length;
  return children.flatMap((child) => (wasCalled(child) ? [child] : calledChildren(child)));
}

function isNonFinite({ nan, inf }: TensorSummary): boolean {
  return Boolean(nan || inf);
}
