// Pickle's stack machine, protocols 2 to 5, with every call left as a description of itself.
import { damaged, overLimit } from "../failures";
import { LIMITS } from "../limits";
import { slice } from "../source";
import type { Cursor } from "./cursor";
import { type Dict, Global, Instance, Persistent, type Pickled, Unread } from "./pickled";

const MAX_TEXT_BYTES = 2 ** 16;
const MAX_INTEGER_BYTES = 32;
/** Python itself gives up on far shallower objects. */
const MAX_OPEN_MARKS = 10_000;
const STOP = 0x2e;

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** Reads one pickle, and leaves the cursor after it. `references` gets each persistent id. */
export function unpickle(cursor: Cursor, references: Persistent[] = []): Pickled {
  const machine = new Machine(cursor, references);
  for (let count = 0; count < LIMITS.pickleInstructions; count++) {
    const opcode = cursor.uint(1);
    if (opcode === STOP) return machine.pop();
    const instruction = INSTRUCTIONS[opcode];
    if (!instruction) throw machine.invalid(`the unknown instruction 0x${opcode.toString(16)}`);
    const result = instruction(machine, cursor);
    if (result !== undefined) machine.stack.push(result);
  }
  throw overLimit(cursor.source.name, LIMITS.pickleInstructions, "pickle instructions");
}

class Machine {
  readonly stack: Pickled[] = [];
  private readonly marks: number[] = [];
  private readonly memo: Pickled[] = [];

  constructor(
    private readonly cursor: Cursor,
    private readonly references: Persistent[],
  ) {}

  invalid(what: string) {
    const { source, position } = this.cursor;
    return damaged("invalid-pickle", source.name, `its pickle has ${what} before byte ${position}`);
  }

  top(): Pickled {
    const value = this.stack.at(-1);
    if (value === undefined) throw this.invalid("too few operands");
    return value;
  }

  pop(): Pickled {
    this.top();
    return this.stack.pop() as Pickled;
  }

  popSome(count: number): Pickled[] {
    if (this.stack.length < count) throw this.invalid("too few operands");
    return this.stack.splice(-count);
  }

  mark(): undefined {
    if (this.marks.push(this.stack.length) > MAX_OPEN_MARKS) {
      throw overLimit(this.cursor.source.name, LIMITS.nesting, "levels of nesting");
    }
  }

  popToMark(): Pickled[] {
    const mark = this.marks.pop();
    if (mark === undefined) throw this.invalid("an end without a start");
    return this.stack.splice(mark);
  }

  /** A recursive tuple is abandoned by popping its items, and then its mark. */
  discard(): undefined {
    if (this.marks.at(-1) === this.stack.length) this.marks.pop();
    else this.pop();
  }

  remember(index = this.memo.length): undefined {
    if (index > LIMITS.pickleInstructions) throw this.invalid("a wild memo index");
    this.memo[index] = this.top();
  }

  recall(index: number): Pickled {
    const value = this.memo[index];
    if (value === undefined) throw this.invalid("a reference to nothing");
    return value;
  }

  append(items: Pickled[]): undefined {
    const target = this.top();
    if (target instanceof Instance) target.items ??= [];
    const list = target instanceof Instance ? target.items : target;
    if (!Array.isArray(list)) throw this.invalid("items for something that is no list");
    for (const item of items) list.push(item);
  }

  setItems(pairs: Pickled[]): undefined {
    const target = this.top();
    if (target instanceof Instance) target.entries ??= new Map();
    const dict = target instanceof Instance ? target.entries : target;
    if (!(dict instanceof Map)) throw this.invalid("entries for something that is no dict");
    fill(dict, pairs);
  }

  call([callee, args, keywords]: Pickled[], isNew = false): Instance {
    if (!Array.isArray(args)) throw this.invalid("arguments that are no tuple");
    return new Instance(callee, keywords ? [...args, keywords] : args, isNew);
  }

  build(): undefined {
    const [state, target] = [this.pop(), this.top()];
    if (target instanceof Instance) target.state = state;
  }

  stackGlobal(): Global {
    const [module, name] = this.popSome(2);
    if (typeof module === "string" && typeof name === "string") return new Global(module, name);
    throw this.invalid("a class without a name");
  }

  persistent(): Persistent {
    const reference = new Persistent(this.pop());
    this.references.push(reference);
    return reference;
  }
}

function fill(dict: Dict, pairs: Pickled[]): Dict {
  for (let i = 1; i < pairs.length; i += 2) dict.set(pairs[i - 1] as Pickled, pairs[i] as Pickled);
  return dict;
}

function unread(cursor: Cursor, length: number, isText = false): Unread {
  const start = cursor.position;
  cursor.skip(length);
  return new Unread(slice(cursor.source, start, length), isText);
}

function text(cursor: Cursor, length: number): string | Unread {
  if (length > MAX_TEXT_BYTES) return unread(cursor, length, true);
  return decoder.decode(cursor.take(length));
}

function integer(cursor: Cursor, length: number): number | bigint | Unread {
  if (length > MAX_INTEGER_BYTES) return unread(cursor, length);
  const unsigned = cursor.take(length).reduceRight((sum, byte) => (sum << 8n) | BigInt(byte), 0n);
  const value = BigInt.asIntN(8 * length, unsigned);
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}

const instance = ([callee, ...args]: Pickled[]) => new Instance(callee, args);
const line = (cursor: Cursor) => cursor.line(LIMITS.nameLength);

/** What an instruction returns is pushed. The names are those of Python's `pickletools`. */
type Instruction = (machine: Machine, cursor: Cursor) => Pickled | undefined;

const INSTRUCTIONS: Record<number, Instruction> = {
  128: (_, c) => void c.skip(1), // PROTO
  149: (_, c) => void c.skip(8), // FRAME
  40: (m) => m.mark(), // MARK
  48: (m) => m.discard(), // POP
  49: (m) => void m.popToMark(), // POP_MARK
  50: (m) => m.top(), // DUP

  78: () => null, // NONE
  136: () => true, // NEWTRUE
  137: () => false, // NEWFALSE
  73: (_, c) => Number(line(c)), // INT, which Python 2 wrote for 64-bit integers
  74: (_, c) => c.uint(4) | 0, // BININT
  75: (_, c) => c.uint(1), // BININT1
  77: (_, c) => c.uint(2), // BININT2
  138: (_, c) => integer(c, c.uint(1)), // LONG1
  139: (_, c) => integer(c, c.uint(4)), // LONG4
  71: (_, c) => c.float(), // BINFLOAT

  85: (_, c) => text(c, c.uint(1)), // SHORT_BINSTRING
  84: (_, c) => text(c, c.uint(4)), // BINSTRING
  140: (_, c) => text(c, c.uint(1)), // SHORT_BINUNICODE
  88: (_, c) => text(c, c.uint(4)), // BINUNICODE
  141: (_, c) => text(c, c.uint(8)), // BINUNICODE8
  67: (_, c) => unread(c, c.uint(1)), // SHORT_BINBYTES
  66: (_, c) => unread(c, c.uint(4)), // BINBYTES
  142: (_, c) => unread(c, c.uint(8)), // BINBYTES8
  150: (_, c) => unread(c, c.uint(8)), // BYTEARRAY8
  152: () => undefined, // READONLY_BUFFER

  41: () => [], // EMPTY_TUPLE
  133: (m) => m.popSome(1), // TUPLE1
  134: (m) => m.popSome(2), // TUPLE2
  135: (m) => m.popSome(3), // TUPLE3
  116: (m) => m.popToMark(), // TUPLE
  93: () => [], // EMPTY_LIST
  108: (m) => m.popToMark(), // LIST
  97: (m) => m.append(m.popSome(1)), // APPEND
  101: (m) => m.append(m.popToMark()), // APPENDS
  143: () => [], // EMPTY_SET
  144: (m) => m.append(m.popToMark()), // ADDITEMS
  145: (m) => m.popToMark(), // FROZENSET
  125: () => new Map(), // EMPTY_DICT
  100: (m) => fill(new Map(), m.popToMark()), // DICT
  115: (m) => m.setItems(m.popSome(2)), // SETITEM
  117: (m) => m.setItems(m.popToMark()), // SETITEMS

  113: (m, c) => m.remember(c.uint(1)), // BINPUT
  114: (m, c) => m.remember(c.uint(4)), // LONG_BINPUT
  148: (m) => m.remember(), // MEMOIZE
  104: (m, c) => m.recall(c.uint(1)), // BINGET
  106: (m, c) => m.recall(c.uint(4)), // LONG_BINGET

  99: (_, c) => new Global(line(c), line(c)), // GLOBAL
  147: (m) => m.stackGlobal(), // STACK_GLOBAL
  82: (m) => m.call(m.popSome(2)), // REDUCE
  129: (m) => m.call(m.popSome(2), true), // NEWOBJ
  146: (m) => m.call(m.popSome(3), true), // NEWOBJ_EX
  111: (m) => instance(m.popToMark()), // OBJ
  98: (m) => m.build(), // BUILD
  81: (m) => m.persistent(), // BINPERSID
};
