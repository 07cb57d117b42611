import type { Exit, Expression, Statement, StatementOf } from "./ast";
import { guardsOf } from "./conditions";
import { assign, decide, elementOf, evaluate } from "./expressions";
import { Scope } from "./scope";
import type { Context } from "./trace";
import { type ClassValue, callOf, either, type FunctionValue, unknown } from "./value";
import type { Walk } from "./walk";

const ENDS_PROGRAM = ["sys.exit", "exit", "quit", "os._exit"];

/** Walks a block once, and says how it ends if no path reaches its last line. */
export function run(walk: Walk, block: readonly Statement[]): Exit | undefined {
  for (const statement of block) {
    walk.place.statement = statement;
    const exit = step(walk, statement);
    if (exit) return exit;
  }
  return undefined;
}

function step(walk: Walk, statement: Statement): Exit | undefined {
  switch (statement.kind) {
    case "assign": {
      const value = evaluate(walk, statement.value);
      for (const target of statement.targets) assign(walk, target, value);
      return ENDS_PROGRAM.includes(callOf(value)?.path ?? "") ? "raise" : undefined;
    }
    case "exit": {
      const value = statement.value && evaluate(walk, statement.value);
      if (value) walk.frames.at(-1)?.returned.push(value);
      return statement.how;
    }
    case "if":
      return branch(walk, statement);
    case "with":
      return enter(walk, statement);
    case "try":
      return attempt(walk, statement);
    case "loop":
      loop(walk, statement);
      break;
    case "import":
      for (const { name, path } of statement.names) walk.bind(name, { kind: "import", path });
      break;
    case "global":
      for (const name of statement.names) walk.place.scope.outer.add(name);
      break;
    case "function":
      walk.bind(statement.definition.name, defineFunction(walk, statement));
      break;
    case "class":
      walk.bind(statement.name, defineClass(walk, statement));
      break;
  }
  return undefined;
}

function branch(walk: Walk, { test, body, otherwise }: StatementOf<"if">): Exit | undefined {
  const outcome = decide(walk, test);
  if (outcome !== undefined) return run(walk, outcome ? body : otherwise);

  const tryArm = (block: Statement[], holds: boolean) => {
    const entered = guardsOf(test, holds, walk.trace.text);
    let exit: Exit | undefined;
    const writes = walk.memory.attempt(() => {
      exit = walk.within({ guards: [...walk.place.guards, ...entered] }, () => run(walk, block));
    });
    return { entered, exit, writes };
  };
  const arms = [tryArm(body, true), tryArm(otherwise, false)] as const;
  const staying = arms.find(({ exit }) => !exit);
  const leaving = arms.find(({ exit }) => exit);
  if (staying && leaving) {
    // The rest of the block is, in effect, inside the arm that did not leave it.
    const assumed = leaving.exit === "raise";
    const implied = staying.entered.map((guard) => ({ ...guard, assumed }));
    walk.place.guards = [...walk.place.guards, ...implied];
    const locals = walk.place.scope.names;
    if (leaving.exit !== "jump")
      leaving.writes.set(locals, staying.writes.get(locals) ?? new Map());
  }
  walk.memory.merge(arms[0].writes, arms[1].writes);
  return staying ? undefined : leaving?.exit;
}

function enter(walk: Walk, statement: StatementOf<"with">): Exit | undefined {
  const loopDepth = walk.place.loops.length;
  const entered = statement.items.flatMap(({ value: node, target }): Context[] => {
    const value = evaluate(walk, node);
    if (target) assign(walk, target, unknown());
    const inner = value.kind === "manager" ? value.contexts : [{ value }];
    return inner.map((context) => ({ value: context.value, node, statement, loopDepth }));
  });
  const outside = walk.place.contexts;
  walk.place.contexts = [...outside, ...entered];
  const exit = run(walk, statement.body);
  walk.place.contexts = outside;
  return exit;
}

/** Handlers are walked for their calls. What they assign is a fallback, and is dropped. */
function attempt(walk: Walk, { body, handlers, from }: StatementOf<"try">): Exit | undefined {
  const exit = run(walk, body);
  const guards = [...walk.place.guards, { key: `except at ${from}`, holds: true }];
  for (const handler of handlers) {
    walk.memory.attempt(() => walk.within({ guards }, () => run(walk, handler)));
  }
  return handlers.length > 0 ? undefined : exit;
}

function loop(walk: Walk, statement: StatementOf<"loop">): void {
  const { target, head, body } = statement;
  // The body is walked once, so a constant that it changes must not keep its first value.
  const unsettle = () => {
    for (const name of assignedIn(body)) {
      const value = walk.place.scope.lookup(name);
      if (value?.kind === "literal") walk.bind(name, either([value, unknown(name)]));
    }
  };
  unsettle();
  const iterable = evaluate(walk, head);
  if (target) assign(walk, target, elementOf(walk, iterable));
  walk.within({ loops: [...walk.place.loops, statement] }, () => run(walk, body));
  unsettle();
}

function assignedIn(block: readonly Statement[]): string[] {
  return block.flatMap((statement) => {
    if (statement.kind === "assign") return statement.targets.flatMap(namesIn);
    if (statement.kind === "if") return assignedIn([...statement.body, ...statement.otherwise]);
    return "body" in statement ? assignedIn(statement.body) : [];
  });
}

function namesIn(target: Expression): string[] {
  if (target.kind === "sequence") return target.items.flatMap(({ value }) => namesIn(value));
  return target.kind === "name" ? [target.name] : [];
}

function defineFunction(walk: Walk, { definition }: StatementOf<"function">): FunctionValue {
  const decorators = definition.decorators.map((node) => {
    return { value: evaluate(walk, node), node, loopDepth: 0 };
  });
  const value: FunctionValue = {
    kind: "function",
    definition,
    scope: walk.place.scope,
    decorators,
  };
  walk.defined.set(definition, value);
  return value;
}

function defineClass(walk: Walk, { name, bases, body }: StatementOf<"class">): ClassValue {
  const outside = walk.place.scope;
  const scope = new Scope(outside);
  walk.within({ scope }, () => run(walk, body));
  const owner: ClassValue = {
    kind: "class",
    name,
    bases: bases.map((base) => evaluate(walk, base)),
    fields: scope.names,
  };
  for (const field of scope.names.values()) {
    // A method does not see the names of its class's body.
    if (field.kind === "function" && field.scope === scope) {
      Object.assign(field, { owner, scope: outside });
    }
  }
  return owner;
}
