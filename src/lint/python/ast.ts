// The part of Python's syntax that the rules need. The rest is `other`, which keeps its parts so
// that the calls inside it are still seen.
import type { Span } from "../rule";

export type Constant = number | string | boolean | null;

export type Expression = Span &
  (
    | { kind: "name"; name: string }
    | { kind: "literal"; value: Constant }
    | { kind: "attribute"; owner: Expression; name: string }
    | { kind: "subscript"; owner: Expression; index: Expression }
    | { kind: "call"; callee: Expression; args: Entry[] }
    | { kind: "operation"; operator: string; operands: Expression[] }
    | { kind: "conditional"; test: Expression; ifTrue: Expression; ifFalse: Expression }
    | { kind: "sequence"; items: Entry[] }
    | { kind: "dictionary"; items: Entry[] }
    | { kind: "comprehension"; item: Expression; loops: Iteration[] }
    | { kind: "lambda"; definition: FunctionDefinition }
    | { kind: "walrus"; target: Expression; value: Expression }
    | { kind: "yield"; parts: Expression[] }
    | { kind: "other"; parts: Expression[] }
  );

export type ExpressionOf<Kind> = Extract<Expression, { kind: Kind }>;

/** An argument of a call, or an item of a list or dictionary. `spread` is `*x` or `**x`. */
export interface Entry {
  key?: string;
  spread?: boolean;
  value: Expression;
}

export interface Iteration {
  target: Expression;
  iterable: Expression;
}

export interface Parameter {
  name: string;
  /** `*args` or `**kwargs`. The bare `*` has the name "". */
  rest: boolean;
  fallback?: Expression;
  annotation?: Expression;
}

export interface FunctionDefinition {
  name: string;
  parameters: Parameter[];
  decorators: Expression[];
  body: Statement[];
}

export type Statement = Span &
  (
    | { kind: "assign"; targets: Expression[]; value: Expression }
    | { kind: "import"; names: { name: string; path: string }[] }
    | { kind: "if"; test: Expression; body: Statement[]; otherwise: Statement[] }
    | { kind: "loop"; target?: Expression; head: Expression; body: Statement[] }
    | { kind: "with"; items: { value: Expression; target?: Expression }[]; body: Statement[] }
    | { kind: "try"; body: Statement[]; handlers: Statement[][] }
    | { kind: "function"; definition: FunctionDefinition }
    | { kind: "class"; name: string; bases: Expression[]; body: Statement[] }
    | { kind: "exit"; how: Exit; value?: Expression }
    | { kind: "global"; names: string[] }
  );

export type StatementOf<Kind> = Extract<Statement, { kind: Kind }>;

/** "jump" is `break` or `continue`. */
export type Exit = "return" | "raise" | "jump";

export interface Module {
  text: string;
  body: Statement[];
  /** Every name and attribute that an expression mentions. */
  mentioned: ReadonlySet<string>;
}
