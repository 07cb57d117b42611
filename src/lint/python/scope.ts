import type { Value } from "./value";

/** The names of the module, of a class body, or of one call of a function. */
export class Scope {
  readonly names = new Map<string, Value>();
  /** Names declared `global` or `nonlocal`. */
  readonly outer = new Set<string>();

  constructor(readonly parent?: Scope) {}

  get module(): Scope {
    return this.parent?.module ?? this;
  }

  lookup(name: string): Value | undefined {
    return this.names.get(name) ?? this.parent?.lookup(name);
  }

  /** The scope that an assignment to `name` writes to. */
  home(name: string): Scope {
    if (!this.outer.has(name)) return this;
    let home = this.parent;
    while (home?.parent && !home.names.has(name)) home = home.parent;
    return home ?? this;
  }

  /** How code in this scope can write `value`: "scaler" or "self.scaler". */
  spell(value: Value): string | undefined {
    for (let scope: Scope | undefined = this; scope; scope = scope.parent) {
      for (const name of scope.names.keys()) if (this.lookup(name) === value) return name;
    }
    const self = this.lookup("self");
    const field = self?.kind === "instance" && [...self.fields].find(([, held]) => held === value);
    return field ? `self.${field[0]}` : undefined;
  }
}
