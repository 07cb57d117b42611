// The state that statements, expressions and calls share while a file is walked.
import type { Exit, Expression, FunctionDefinition, Statement } from "./ast";
import { Memory } from "./memory";
import { Scope } from "./scope";
import { type Context, type Site, Trace } from "./trace";
import type { ClassValue, FunctionValue, Instance, Value } from "./value";

/** One call of a function of the file. */
export interface Frame {
  callee: FunctionValue;
  returned: Value[];
  /** The contexts that were open at its first `yield`. */
  yieldedIn?: readonly Context[];
}

/** The three parts of the walk call each other, and meet here. */
export interface Semantics {
  run(block: readonly Statement[]): Exit | undefined;
  evaluate(expression: Expression): Value;
  /** The object behind a library's wrapper, such as a model behind `torch.compile`. */
  unwrap(value: Value): Value;
}

export class Walk {
  readonly trace: Trace;
  readonly memory = new Memory();
  readonly frames: Frame[] = [];
  /** Every function met so far, and how often each was walked. */
  readonly defined = new Map<FunctionDefinition, FunctionValue>();
  readonly visits = new Map<FunctionDefinition, number>();
  readonly latestInstance = new Map<ClassValue, Instance>();

  /** Its arrays are replaced and never changed, since sites keep them. */
  place: Omit<Site, "order"> = {
    walk: 0,
    isSetup: true,
    scope: new Scope(),
    contexts: [],
    guards: [],
    loops: [],
  };
  private order = 0;

  constructor(
    text: string,
    readonly semantics: Semantics,
  ) {
    this.trace = new Trace(text);
  }

  site(): Site {
    const { walk, isSetup, scope, statement, contexts, guards, loops } = this.place;
    return { order: this.order++, walk, isSetup, scope, statement, contexts, guards, loops };
  }

  within<Result>(change: Partial<Omit<Site, "order" | "statement">>, body: () => Result): Result {
    const outside = this.place;
    // Spelled out, since a spread of so many shapes of `change` is several times slower.
    this.place = {
      walk: change.walk ?? outside.walk,
      isSetup: change.isSetup ?? outside.isSetup,
      scope: change.scope ?? outside.scope,
      statement: outside.statement,
      contexts: change.contexts ?? outside.contexts,
      guards: change.guards ?? outside.guards,
      loops: change.loops ?? outside.loops,
    };
    const result = body();
    this.place = outside;
    return result;
  }

  bind(name: string, value: Value): void {
    this.memory.write(this.place.scope.home(name).names, name, value);
  }
}
