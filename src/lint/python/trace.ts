// What a file does, as far as can be told without running it: its calls in order, each with its
// arguments and the branches, loops and `with` blocks around it.
import { textOf } from "../lines";
import type { Span } from "../rule";
import type { Expression, ExpressionOf, Statement, StatementOf } from "./ast";
import type { Scope } from "./scope";
import type { Item, Value, ValueOf } from "./value";

/** An entered `with` item, or a decorator of the running function. */
export interface Context {
  value: Value;
  node: Expression;
  statement?: StatementOf<"with">;
  /** How many loops were already running when it was entered. */
  loopDepth: number;
}

/** A condition that holds, or does not, on the way to a site. Equal keys are one condition. */
export interface Guard {
  key: string;
  holds: boolean;
  /** The program ends if it is otherwise, so nothing later can have missed this branch. */
  assumed?: boolean;
}

/** Where and when something happens. */
export interface Site {
  order: number;
  /**
   * The walk that it is part of. Walk 0 is the top level; each function that the walks before it
   * never reached gets one of its own.
   */
  walk: number;
  /** Whether it runs before every other walk: at the top level, or in a constructor. */
  isSetup: boolean;
  scope: Scope;
  statement?: Statement;
  /** Each outermost first. */
  contexts: readonly Context[];
  guards: readonly Guard[];
  loops: readonly Statement[];
}

export interface Call {
  node: ExpressionOf<"call">;
  callee: Value;
  /** The last part of the callee's name, such as "backward". */
  name: string;
  /** The full name of an imported callee, and "" for any other. */
  path: string;
  /** What a method was called on. */
  receiver?: Value;
  args: Item[];
  /** Whether the callee is in this file and was walked, so that its effects are in the trace. */
  followed: boolean;
  site: Site;
}

/** `owner.name = value` */
export interface Store {
  owner: Value;
  name: string;
  value: Value;
  site: Site;
}

export class Trace {
  readonly calls: Call[] = [];
  readonly stores: Store[] = [];
  /** `owner[index] = value` */
  readonly itemStores: { owner: Value; value: Value; site: Site }[] = [];
  /** Each value that was given a name, as a variable or as an attribute. */
  readonly assignments: { name: string; value: Value }[] = [];
  readonly operations: ValueOf<"operation">[] = [];
  private readonly byName = new Map<string, Call[]>();

  constructor(readonly text: string) {}

  add(call: Call): void {
    this.calls.push(call);
    const namesakes = this.byName.get(call.name);
    if (namesakes) namesakes.push(call);
    else this.byName.set(call.name, [call]);
  }

  /** The calls by any of these names whose effects are not in the trace, in order. */
  named(...names: string[]): Call[] {
    return names
      .flatMap((name) => this.byName.get(name) ?? [])
      .filter(({ followed }) => !followed)
      .sort((a, b) => a.site.order - b.site.order);
  }

  /** The calls that may run after `first` and before `last`. */
  between(first: Site, last: Site): Call[] {
    const stretch = this.calls.slice(
      this.countBefore(first.order + 1),
      this.countBefore(last.order),
    );
    return stretch.filter(({ site }) => mayPrecede(site, last));
  }

  source(span: Span): string {
    return textOf(this.text, span);
  }

  private countBefore(order: number): number {
    let low = 0;
    for (let high = this.calls.length; low < high; ) {
      const middle = (low + high) >> 1;
      if ((this.calls[middle]?.site.order ?? order) < order) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}

/** A call's argument by its keyword, or else by its position. */
export function argument(call: Call, keyword: string, position = -1): Value | undefined {
  return (
    call.args.find(({ key }) => key === keyword) ??
    call.args.filter(({ key, spread }) => key === undefined && !spread)[position]
  )?.value;
}

/** With `*args` or `**kwargs`, an argument that seems absent may be there. */
export function hasSpread(call: Call): boolean {
  return call.args.some(({ spread }) => spread);
}

/** Whether one pass through the code can reach `first` and then `second`. */
export function mayPrecede(first: Site, second: Site): boolean {
  return (
    first.order < second.order &&
    (first.walk === second.walk || first.isSetup) &&
    mayHoldAt(first.guards, second)
  );
}

/** Whether no condition on the way to `site` contradicts one of `guards`. */
export function mayHoldAt(guards: readonly Guard[], site: Site): boolean {
  return !guards.some(({ key, holds }) => isGuardedBy(site, { key, holds: !holds }));
}

/** Whether every condition on `site` also holds at `given`. */
export function isImplied(site: Site, given: Site): boolean {
  return site.guards.every((guard) => guard.assumed || isGuardedBy(given, guard));
}

function isGuardedBy({ guards }: Site, { key, holds }: Guard): boolean {
  return guards.some((guard) => guard.key === key && guard.holds === holds);
}
