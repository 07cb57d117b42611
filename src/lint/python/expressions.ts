import type { Constant, Entry, Expression, ExpressionOf } from "./ast";
import { call, invoke, isDecorated, mayVisit } from "./calls";
import { fold, guardsOf, readsOnlyNames } from "./conditions";
import { inBases } from "./memory";
import { Scope } from "./scope";
import { callOf, constantOf, either, type Item, unknown, type Value, type ValueOf } from "./value";
import type { Walk } from "./walk";

const BUILTINS = /^(dict|float|list|tuple|filter|super|print|len|exit|quit|exec|globals|setattr)$/;

export function evaluate(walk: Walk, node: Expression): Value {
  switch (node.kind) {
    case "literal":
      return { kind: "literal", value: node.value, node };
    case "name":
      return walk.place.scope.lookup(node.name) ?? undeclared(walk, node);
    case "attribute":
      return attributeOf(walk, evaluate(walk, node.owner), node.name);
    case "subscript": {
      const owner = evaluate(walk, node.owner);
      const index = constantOf(evaluate(walk, node.index));
      return (index === undefined && anyEntryOf(owner)) || elementOf(walk, owner, index);
    }
    case "call":
      return call(walk, node, evaluate(walk, node.callee), itemsOf(walk, node.args));
    case "operation":
      return operate(walk, node);
    case "conditional": {
      const outcome = decide(walk, node.test);
      if (outcome !== undefined) return evaluate(walk, outcome ? node.ifTrue : node.ifFalse);
      const arm = (holds: boolean, expression: Expression) => {
        const guards = [...walk.place.guards, ...guardsOf(node.test, holds, walk.trace.text)];
        return walk.within({ guards }, () => evaluate(walk, expression));
      };
      return either([arm(true, node.ifTrue), arm(false, node.ifFalse)]);
    }
    case "sequence":
    case "dictionary": {
      const items = itemsOf(walk, node.items);
      const exact = node.kind === "sequence" && !items.some(({ spread }) => spread);
      return { kind: "collection", items, exact, node, site: walk.site() };
    }
    case "comprehension":
      return walk.within({ scope: new Scope(walk.place.scope) }, () => {
        for (const { target, iterable } of node.loops) {
          assign(walk, target, elementOf(walk, evaluate(walk, iterable)));
        }
        const items = [{ value: evaluate(walk, node.item) }];
        return { kind: "collection", items, exact: false, node, site: walk.site() };
      });
    case "lambda":
      return { ...node, kind: "function", scope: walk.place.scope, decorators: [] };
    case "walrus": {
      const value = evaluate(walk, node.value);
      assign(walk, node.target, value);
      return value;
    }
    case "yield":
    case "other": {
      const frame = walk.frames.at(-1);
      if (frame && node.kind === "yield") frame.yieldedIn ??= walk.place.contexts;
      for (const part of node.parts) evaluate(walk, part);
      return unknown();
    }
  }
}

/** Evaluates a condition, and gives its outcome if that is certain. */
export function decide(walk: Walk, test: Expression): boolean | undefined {
  const outcome = constantOf(evaluate(walk, test));
  return outcome !== undefined && readsOnlyNames(test) ? Boolean(outcome) : undefined;
}

export function assign(walk: Walk, target: Expression, value: Value): void {
  if ("name" in target) walk.trace.assignments.push({ name: target.name, value });
  if (target.kind === "name") {
    walk.bind(target.name, value);
  } else if (target.kind === "sequence") {
    const isPlain = !target.items.some(({ spread }) => spread);
    for (const [index, item] of target.items.entries()) {
      assign(walk, item.value, isPlain ? elementOf(walk, value, index) : unknown());
    }
  } else if (target.kind === "attribute") {
    const owner = evaluate(walk, target.owner);
    walk.trace.stores.push({ owner, name: target.name, value, site: walk.site() });
    walk.memory.write(walk.memory.fieldsOf(walk.semantics.unwrap(owner)), target.name, value);
  } else if (target.kind === "subscript") {
    const owner = evaluate(walk, target.owner);
    const key = constantOf(evaluate(walk, target.index));
    walk.trace.itemStores.push({ owner, value, site: walk.site() });
    if (owner.kind !== "collection") return;
    owner.items.push({ key: typeof key === "string" ? key : undefined, value });
    owner.exact = false;
  }
}

/** Without `index`, any one of its items. */
export function elementOf(walk: Walk, owner: Value, index?: Constant): Value {
  if (owner.kind === "choice" && index !== undefined) {
    return either(owner.options.map((option) => elementOf(walk, option, index)));
  }
  const known = owner.kind === "collection" && knownElement(owner, index);
  if (known) return known;
  const element: Value = { kind: "element", owner, index };
  return index === undefined ? element : walk.memory.guess(owner, `[${index}]`, element);
}

/** `{"fp16": torch.float16, "bf16": torch.bfloat16}[args.dtype]` */
function anyEntryOf(table: Value): Value | undefined {
  if (table.kind !== "collection" || table.node.kind !== "dictionary") return undefined;
  const values = table.items.map(({ value }) => value);
  return values.length > 1 && values.every(({ kind }) => kind === "import")
    ? either(values)
    : undefined;
}

function knownElement({ items, exact }: ValueOf<"collection">, index?: Constant) {
  if (typeof index === "number") return exact ? items.at(index)?.value : undefined;
  if (typeof index !== "string" || items.some(({ spread }) => spread)) return undefined;
  const stored = items.filter(({ key }) => key === index).map(({ value }) => value);
  return stored.length > 0 ? either(stored) : undefined;
}

function attributeOf(walk: Walk, owner: Value, name: string): Value {
  const caller = walk.frames.at(-1)?.callee;
  const isSuper = callOf(owner)?.path === "super";
  const holder = isSuper && caller?.self ? caller.self : walk.semantics.unwrap(owner);
  const found =
    isSuper && caller?.owner ? inBases(caller.owner, name) : walk.memory.known(holder, name);
  if (!found) {
    const guess: Value =
      owner.kind === "import"
        ? { kind: "import", path: `${owner.path}.${name}` }
        : { kind: "attribute", owner, name };
    return walk.memory.guess(owner, name, guess);
  }
  if (found.kind !== "function" || !found.owner || found.self) return found;
  if (isDecorated(found, "staticmethod")) return found;
  if (isDecorated(found, "classmethod")) return { ...found, self: found.owner };
  if (holder.kind === "class") return found;
  const bound = { ...found, self: holder };
  if (!isDecorated(found, "property") && !isDecorated(found, "cached_property")) return bound;
  return mayVisit(walk, bound) ? invoke(walk, bound, []) : unknown(name);
}

function operate(walk: Walk, node: ExpressionOf<"operation">): Value {
  const { operator } = node;
  const operands = node.operands.map((operand) => evaluate(walk, operand));
  const value = fold(operator, operands);
  if (value !== undefined) return { kind: "literal", value, node };
  if (operator === "or") return either(operands);
  const operation = { kind: "operation" as const, operator, operands, node, site: walk.site() };
  walk.trace.operations.push(operation);
  return operation;
}

function itemsOf(walk: Walk, entries: readonly Entry[]): Item[] {
  return entries.map(({ key, spread, value }) => ({ key, spread, value: evaluate(walk, value) }));
}

/** A builtin, or a name from `import *`. It is bound so that it stays one object. */
function undeclared(walk: Walk, node: ExpressionOf<"name">): Value {
  const { name } = node;
  const value: Value = BUILTINS.test(name)
    ? { kind: "import", path: name }
    : name === "__name__"
      ? { kind: "literal", value: "__main__", node }
      : unknown(name);
  walk.place.scope.module.names.set(name, value);
  return value;
}
