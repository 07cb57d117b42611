import { type ClassValue, either, unknown, type Value } from "./value";

type Cells = Map<string, Value>;

/** What a branch left in each cell that it wrote. */
export type Writes = Map<Cells, Cells>;

/** Every variable and attribute, with a way to try one branch and take its writes back. */
export class Memory {
  private readonly journal: [Cells, string, Value | undefined][] = [];
  private readonly foreignFields = new Map<Value, Cells>();
  /** So that `args.scaler` is the same object each time that it is read. */
  private readonly guesses = new Map<Value, Cells>();

  write(cells: Cells, name: string, value: Value): void {
    this.journal.push([cells, name, cells.get(name)]);
    cells.set(name, value);
  }

  /** Code that cannot be read may have changed any setting in `cells`, or among their `defaults`. */
  unsettle(cells: Cells, defaults: Cells = new Map()): void {
    for (const [name, value] of new Map([...defaults, ...cells])) {
      if (isSetting(value)) this.write(cells, name, either([value, unknown(name)]));
    }
  }

  fieldsOf(owner: Value): Cells {
    return "fields" in owner ? owner.fields : cellsIn(this.foreignFields, owner);
  }

  /** An attribute that this file assigned or defined. */
  known(owner: Value, name: string): Value | undefined {
    if (owner.kind === "class") return inherited(owner, name);
    if (owner.kind === "instance") return owner.fields.get(name) ?? inherited(owner.of, name);
    return this.foreignFields.get(owner)?.get(name);
  }

  /** A stand-in for a part of `owner` that comes from elsewhere. */
  guess(owner: Value, key: string, first: Value): Value {
    const guesses = cellsIn(this.guesses, owner);
    if (!guesses.has(key)) guesses.set(key, first);
    return guesses.get(key) ?? first;
  }

  /** Runs `branch`, and undoes what it wrote. */
  attempt(branch: () => void): Writes {
    const start = this.journal.length;
    branch();
    const writes: Writes = new Map();
    for (const [cells, name, before] of this.journal.splice(start).reverse()) {
      const left = cellsIn(writes, cells);
      const value = cells.get(name);
      if (value && !left.has(name)) left.set(name, value);
      if (before) cells.set(name, before);
      else cells.delete(name);
    }
    return writes;
  }

  /** Leaves in each cell whatever either of two branches would have left. */
  merge(first: Writes, second: Writes): void {
    for (const [cells, left] of first) {
      const others = second.get(cells);
      for (const [name, value] of left) this.join(cells, name, value, others?.get(name));
    }
    for (const [cells, left] of second) {
      const others = first.get(cells);
      for (const [name, value] of left) if (!others?.has(name)) this.join(cells, name, value);
    }
  }

  private join(cells: Cells, name: string, value: Value, written?: Value): void {
    // `if short: args.steps = 1` says nothing of the other branch.
    const other = written ?? cells.get(name) ?? (isSetting(value) ? unknown(name) : undefined);
    this.write(cells, name, other ? either([value, other]) : value);
  }
}

export function inherited(owner: ClassValue, name: string): Value | undefined {
  return owner.fields.get(name) ?? inBases(owner, name);
}

export function inBases({ bases }: ClassValue, name: string): Value | undefined {
  for (const base of bases) {
    const found = base.kind === "class" && inherited(base, name);
    if (found) return found;
  }
  return undefined;
}

function isSetting(value: Value): boolean {
  return value.kind === "literal" || (value.kind === "import" && /float|half/.test(value.path));
}

function cellsIn<Key>(table: Map<Key, Cells>, key: Key): Cells {
  const cells = table.get(key) ?? new Map();
  table.set(key, cells);
  return cells;
}
