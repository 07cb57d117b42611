// Follows calls into the file's own functions and classes.
import type { ExpressionOf } from "./ast";
import { inherited } from "./memory";
import { Scope } from "./scope";
import type { Call, Context } from "./trace";
import {
  type ClassValue,
  callOf,
  constantOf,
  either,
  type FunctionValue,
  type Instance,
  type Item,
  nameOf,
  unknown,
  type Value,
} from "./value";
import type { Frame, Walk } from "./walk";

/** These keep the work linear in the file's length. A call past them counts as a library's. */
const MOST_VISITS = 8;
const DEEPEST_CALL = 10;

/** For a function that nothing in the file calls: any parameter may have any value. */
export const ANY_ARGUMENTS: Item[] = [{ spread: true, value: unknown() }];

export function call(walk: Walk, node: ExpressionOf<"call">, callee: Value, args: Item[]): Value {
  // `amp = partial(torch.autocast, "cuda") if args.amp else nullcontext`
  if (callee.kind === "choice" && callee.options.some(isEmptyContext)) {
    return either(callee.options.map((option) => call(walk, node, option, args)));
  }
  const partial = callOf(callee);
  if (partial?.path === "functools.partial" && partial.args[0]) {
    const [{ value: inner }, ...given] = partial.args as [Item, ...Item[]];
    const kept = given.filter(({ key }) => !key || !args.some((item) => item.key === key));
    return call(walk, node, inner, [...kept, ...args]);
  }
  const target = walk.semantics.unwrap(callee);
  const method = target.kind === "instance" ? callMethodOf(target) : target;
  const followed =
    target.kind === "class" || (method?.kind === "function" && mayVisit(walk, method));
  const made: Call = {
    node,
    callee,
    name: callee.kind === "function" ? callee.definition.name : nameOf(callee),
    path: callee.kind === "import" ? callee.path : "",
    receiver: callee.kind === "attribute" ? callee.owner : undefined,
    args,
    followed,
    site: walk.site(),
  };
  walk.trace.add(made);
  if (target.kind === "class") return construct(walk, target, args);
  if (followed && method?.kind === "function") return invoke(walk, method, args);
  return builtIn(walk, made) ?? { kind: "result", call: made };
}

export function construct(walk: Walk, of: ClassValue, args: Item[]): Instance {
  const instance: Instance = { kind: "instance", of, fields: new Map() };
  walk.latestInstance.set(of, instance);
  const initializer = inherited(of, "__init__");
  if (initializer?.kind !== "function") {
    // A dataclass: its fields are its parameters, and the class holds their defaults.
    const isVague = args.some(({ key }) => key === undefined);
    for (const [name, { kind }] of of.fields) {
      if (isVague && kind !== "function") instance.fields.set(name, unknown(name));
    }
    for (const { key, value } of args) if (key) instance.fields.set(key, value);
  } else if (mayVisit(walk, initializer)) {
    invoke(walk, { ...initializer, self: instance }, args);
  }
  return instance;
}

export function invoke(walk: Walk, callee: FunctionValue, args: Item[]): Value {
  const { definition, decorators } = callee;
  walk.visits.set(definition, (walk.visits.get(definition) ?? 0) + 1);
  const scope = new Scope(callee.scope);
  const given = callee.self ? [{ value: callee.self }, ...args] : args;
  walk.within({ scope: callee.scope }, () => bindParameters(walk, callee, given, scope));

  const { contexts: outside, loops } = walk.place;
  const entered = decorators.map((context): Context => ({ ...context, loopDepth: loops.length }));
  const frame: Frame = { callee, returned: [] };
  walk.frames.push(frame);
  const exit = walk.within({ scope, contexts: [...outside, ...entered] }, () =>
    walk.semantics.run(definition.body),
  );
  walk.frames.pop();

  if (!frame.yieldedIn) return either(exit ? frame.returned : [...frame.returned, unknown()]);
  if (!isDecorated(callee, "contextmanager")) return unknown();
  return { kind: "manager", contexts: frame.yieldedIn.slice(outside.length) };
}

export function isDecorated({ decorators }: FunctionValue, name: string): boolean {
  return decorators.some(({ value }) => nameOf(value) === name);
}

export function mayVisit({ frames, visits }: Walk, { definition }: FunctionValue): boolean {
  return (
    (visits.get(definition) ?? 0) < MOST_VISITS &&
    frames.length < DEEPEST_CALL &&
    !frames.some(({ callee }) => callee.definition === definition)
  );
}

function isEmptyContext(value: Value): boolean {
  return value.kind === "import" && /^contextlib\.(nullcontext|suppress)$/.test(value.path);
}

function callMethodOf(self: Instance): FunctionValue | undefined {
  const method = inherited(self.of, "__call__") ?? inherited(self.of, "forward");
  return method?.kind === "function" ? { ...method, self } : undefined;
}

function bindParameters(walk: Walk, callee: FunctionValue, args: Item[], scope: Scope): void {
  const spreadAt = args.findIndex(({ spread }) => spread);
  let positional = (spreadAt < 0 ? args : args.slice(0, spreadAt)).filter(({ key }) => !key);
  for (const { name, rest, fallback, annotation } of callee.definition.parameters) {
    if (rest) positional = [];
    const given = (positional.shift() ?? args.find(({ key }) => key === name))?.value;
    const value =
      given ?? (spreadAt < 0 && fallback ? walk.semantics.evaluate(fallback) : undefined);
    // With no caller in sight, a default such as `dtype=torch.float16` is one possibility.
    const likely =
      !value && fallback?.kind === "attribute" ? [walk.semantics.evaluate(fallback)] : [];
    const type = !value && annotation ? walk.semantics.evaluate(annotation) : undefined;
    const path = type?.kind === "import" ? type.path : undefined;
    scope.names.set(name, value ?? either([...likely, { kind: "unknown", name, type: path }]));
  }
}

/** The few library calls that make or change something that the walk keeps track of. */
function builtIn(walk: Walk, { path, name, receiver, args, node, site }: Call): Value | undefined {
  const first = args[0]?.value;
  const second = args[1]?.value;
  const text = constantOf(first);
  if (path === "dict") {
    const items = args.map((item) => (item.key ? item : { ...item, spread: true }));
    return { kind: "collection", items, exact: false, node, site };
  }
  if (path === "float" && typeof text === "number") return first;
  if (receiver?.kind === "collection" && ["append", "extend", "update"].includes(name)) {
    receiver.items.push(
      ...args.map((item) => ({ ...item, spread: !item.key && name !== "append" })),
    );
    receiver.exact = false;
  }
  if (receiver && name === "register_buffer" && typeof text === "string" && second) {
    walk.memory.write(walk.memory.fieldsOf(receiver), text, second);
  }
  // These are how a script lets its command line or a config file override its constants.
  if (path === "exec" || (name === "update" && callOf(receiver)?.path === "globals")) {
    walk.memory.unsettle(site.scope.module.names);
  }
  if (path === "setattr" && first?.kind === "instance") {
    const field = constantOf(second);
    if (typeof field !== "string") walk.memory.unsettle(first.fields, first.of.fields);
    else if (args[2]) walk.memory.write(first.fields, field, args[2].value);
  }
  return undefined;
}
