// What is known of a Python value without running the code: mostly, how it was made. Two values
// are the same object when they are `===`.
import type { Constant, Expression, FunctionDefinition } from "./ast";
import type { Scope } from "./scope";
import type { Call, Context, Site } from "./trace";

export type Value =
  | { kind: "literal"; value: Constant; node: Expression }
  /** Something outside the file, by its full dotted name. A builtin has no prefix. */
  | { kind: "import"; path: string }
  /** A parameter that no call in the file supplies, with the `type` it is annotated with. */
  | { kind: "unknown"; name?: string; type?: string }
  | { kind: "attribute"; owner: Value; name: string }
  /** An item taken by subscript, by unpacking or by a loop. */
  | { kind: "element"; owner: Value; index?: Constant }
  | { kind: "result"; call: Call }
  | { kind: "operation"; operator: string; operands: Value[]; node: Expression; site: Site }
  /** `exact` means that `items` are all of its items, in order. */
  | { kind: "collection"; items: Item[]; exact: boolean; node: Expression; site: Site }
  /** One of these, depending on a branch. */
  | { kind: "choice"; options: Value[] }
  | FunctionValue
  | ClassValue
  | Instance
  /** What a generator under `@contextmanager` has entered when it yields. */
  | { kind: "manager"; contexts: Context[] };

export type ValueOf<Kind> = Extract<Value, { kind: Kind }>;

export interface Item {
  key?: string;
  spread?: boolean;
  value: Value;
}

export interface FunctionValue {
  kind: "function";
  definition: FunctionDefinition;
  scope: Scope;
  decorators: Context[];
  owner?: ClassValue;
  self?: Value;
}

export interface ClassValue {
  kind: "class";
  name: string;
  bases: Value[];
  fields: Map<string, Value>;
}

export interface Instance {
  kind: "instance";
  of: ClassValue;
  fields: Map<string, Value>;
}

/** Beyond this, a choice says nothing that a rule could use. */
const MOST_OPTIONS = 8;

export function unknown(name?: string): Value {
  return { kind: "unknown", name };
}

export function optionsOf(value: Value | undefined): Value[] {
  if (!value) return [];
  return value.kind === "choice" ? value.options : [value];
}

export function either(values: readonly Value[]): Value {
  const options: Value[] = [];
  for (const value of values) {
    for (const option of optionsOf(value)) {
      if (!options.some((earlier) => isSame(earlier, option))) options.push(option);
    }
  }
  if (options.length > MOST_OPTIONS) return unknown();
  return options.length > 1 ? { kind: "choice", options } : (options[0] ?? unknown());
}

function isSame(a: Value, b: Value): boolean {
  if (a.kind === "literal" && b.kind === "literal") return a.value === b.value;
  return a === b || (a.kind === "import" && b.kind === "import" && a.path === b.path);
}

/** Whether the two are the same object on some branch. */
export function mayBeSame(a: Value | undefined, b: Value | undefined): boolean {
  const others = optionsOf(b);
  return optionsOf(a).some((option) => option.kind !== "literal" && others.includes(option));
}

export function constantOf(value: Value | undefined): Constant | undefined {
  return value?.kind === "literal" ? value.value : undefined;
}

export function numberOf(value: Value | undefined): number | undefined {
  const constant = constantOf(value);
  return typeof constant === "number" ? constant : undefined;
}

export function callOf(value: Value | undefined): Call | undefined {
  return value?.kind === "result" ? value.call : undefined;
}

/** The name by which a parameter, an attribute or an import arrived. */
export function nameOf(value: Value | undefined): string {
  if (value?.kind === "import") return value.path.slice(value.path.lastIndexOf(".") + 1);
  if (value?.kind === "element" && typeof value.index === "string") return value.index;
  return value?.kind === "attribute" || value?.kind === "unknown" ? (value.name ?? "") : "";
}

/** The values that went directly into this one. */
export function inputsOf(value: Value): Value[] {
  switch (value.kind) {
    case "attribute":
    case "element":
      return [value.owner];
    case "result":
      return [value.call.callee, ...value.call.args.map((item) => item.value)];
    case "operation":
      return value.operands;
    case "collection":
      return value.items.map((item) => item.value);
    case "choice":
      return value.options;
    default:
      return [];
  }
}

/** The value and everything that went into it, nearest first. */
export function lineageOf(value: Value | undefined, inputs = inputsOf): Value[] {
  const found = new Set(value && [value]);
  // A set's iterator also visits what is added along the way.
  for (const member of found) for (const input of inputs(member)) found.add(input);
  return [...found];
}
