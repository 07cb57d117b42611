// What a pickle describes, as inert data. No name is looked up, and nothing is called.

import type { ByteSource } from "../source";

export type Pickled =
  | null
  | boolean
  | number
  | bigint
  | string
  /** A list, a tuple or a set. */
  | Pickled[]
  | Dict
  | Global
  | Instance
  | Persistent
  | Unread;

export type Dict = Map<Pickled, Pickled>;

/** A class or a function, by name. */
export class Global {
  constructor(
    readonly module: string,
    readonly name: string,
  ) {}
}

/** The call that would have built an object, and all that would have been put into it. */
export class Instance {
  state?: Pickled;
  items?: Pickled[];
  entries?: Dict;

  constructor(
    readonly callee: Pickled | undefined,
    readonly args: Pickled[],
    /** Built by `__new__`, as a namedtuple is from its fields. */
    readonly isNew = false,
  ) {}

  /** The callee's name without its module. */
  get kind(): string {
    return this.callee instanceof Global ? this.callee.name : "";
  }
}

/** A reference to something outside the pickle: for torch, a storage. */
export class Persistent {
  constructor(readonly id: Pickled) {}
}

/** Bytes, or a very long string or integer, which stay in the file. */
export class Unread {
  constructor(
    readonly bytes: ByteSource,
    readonly isText = false,
  ) {}
}

/** A dict's entries, or those of a subclass such as OrderedDict. */
export function entriesOf(value: Pickled | undefined): Dict | undefined {
  if (value instanceof Map) return value;
  if (!(value instanceof Instance)) return undefined;
  if (value.entries || !/^(OrderedDict|defaultdict)$/.test(value.kind)) return value.entries;
  // Python 2 passed the pairs as an argument.
  const pairs = Array.isArray(value.args[0]) ? value.args[0].filter(Array.isArray) : [];
  return new Map(pairs.map(([key, item]) => [key ?? null, item ?? null]));
}

/** An object's attributes. With `__slots__`, the state is a pair of dicts. */
export function attributesOf(value: Pickled | undefined): Dict | undefined {
  if (!(value instanceof Instance)) return undefined;
  const { state } = value;
  return Array.isArray(state) ? (entriesOf(state[0]) ?? entriesOf(state[1])) : entriesOf(state);
}

/** Follows dict keys, or else attributes. */
export function dig(value: Pickled | undefined, ...path: Pickled[]): Pickled | undefined {
  return path.reduce<Pickled | undefined>(
    (at, key) => entriesOf(at)?.get(key) ?? attributesOf(at)?.get(key),
    value,
  );
}

/** A sequence's items. `torch.Size` is pickled as a call. */
export function itemsOf(value: Pickled | undefined): Pickled[] | undefined {
  const items = value instanceof Instance && value.kind === "Size" ? value.args[0] : value;
  return Array.isArray(items) ? items : undefined;
}
