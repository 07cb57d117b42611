// Keeps each function's lowered tree from one version of a file to the next. An edit changes one
// function, and building the others again would cost a third of the check.
import type { Span } from "../rule";
import type { FunctionDefinition } from "./ast";

/** What lowering a stretch of code has made. */
export interface Made {
  /** Every node, once. */
  nodes: Span[];
  /** Every name and attribute that an expression mentions. */
  mentioned: Set<string>;
}

export interface LoweredFunction extends Made {
  from: number;
  definition: FunctionDefinition;
}

/** A reused tree is moved in place, so the module that it came from is no longer valid. */
export class FunctionCache {
  /** By source text, which two functions may share. */
  private earlier = new Map<string, LoweredFunction[]>();
  private current = new Map<string, LoweredFunction[]>();

  /** Forgets the functions that the last version did not have. */
  beginVersion(): void {
    this.earlier = this.current;
    this.current = new Map();
  }

  get(source: string, from: number, lower: () => LoweredFunction): LoweredFunction {
    const lowered = this.earlier.get(source)?.shift() ?? lower();
    const distance = from - lowered.from;
    if (distance !== 0) {
      lowered.from = from;
      for (const node of lowered.nodes) {
        node.from += distance;
        node.to += distance;
      }
    }
    const twins = this.current.get(source);
    if (twins) twins.push(lowered);
    else this.current.set(source, [lowered]);
    return lowered;
  }
}
