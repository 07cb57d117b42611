import type { Module } from "./ast";
import { ANY_ARGUMENTS, construct, invoke, isDecorated } from "./calls";
import { evaluate } from "./expressions";
import { run } from "./statements";
import type { Trace } from "./trace";
import type { FunctionValue, Value } from "./value";
import { type Semantics, Walk } from "./walk";

/** Walks the top level, and then each function that no walk has reached yet. */
export function traceModule(module: Module, unwrap: Semantics["unwrap"]): Trace {
  const walk: Walk = new Walk(module.text, {
    run: (block) => run(walk, block),
    evaluate: (expression) => evaluate(walk, expression),
    unwrap,
  });
  walk.within({}, () => run(walk, module.body));

  const isPending = ({ definition }: FunctionValue) => !walk.visits.has(definition);
  let walks = 0;
  // A walk may meet nested functions, which then wait for the next round.
  for (;;) {
    const pending = [...walk.defined.values()].filter(isPending);
    if (pending.length === 0) return walk.trace;
    for (const entry of pending.sort((a, b) => turn(a, module) - turn(b, module))) {
      if (isPending(entry)) walk.within({ walk: ++walks }, () => walkAlone(walk, entry));
    }
  }
}

/** Likely callers go first, so that the functions they call are seen with real arguments. */
function turn({ definition: { name }, owner }: FunctionValue, { mentioned }: Module): number {
  const isCalled = mentioned.has(name) || name === "forward" || name === "__init__";
  return (isCalled ? 2 : 0) + (owner && mentioned.has(owner.name) ? 1 : 0);
}

function walkAlone(walk: Walk, entry: FunctionValue): void {
  const { owner, definition } = entry;
  let self: Value | undefined;
  if (owner && !isDecorated(entry, "staticmethod")) {
    self = isDecorated(entry, "classmethod")
      ? owner
      : (walk.latestInstance.get(owner) ?? construct(walk, owner, ANY_ARGUMENTS));
  }
  if (walk.visits.has(definition)) return;
  // Nothing says that it ever runs, so the other walks see what it writes as only possible.
  const writes = walk.memory.attempt(() =>
    walk.within({ isSetup: false }, () => invoke(walk, { ...entry, self }, ANY_ARGUMENTS)),
  );
  walk.memory.merge(writes, new Map());
}
