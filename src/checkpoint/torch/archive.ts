// The two containers of torch.save. Each holds one pickled object, and the storages it refers to.
import { Failure } from "../../failure";
import type { Dtype } from "../../numeric/dtypes";
import type { StoredTensor } from "../checkpoint";
import { dtypeNamed } from "../dtype-names";
import { damaged, truncated } from "../failures";
import { isSize } from "../limits";
import { type ByteSource, readBytes, slice } from "../source";
import type { Bytes } from "./bytes";
import { Cursor } from "./cursor";
import { Global, type Persistent, type Pickled } from "./pickled";
import { unpickle } from "./unpickle";
import { readZip } from "./zip";

export interface Archive {
  name: string;
  format: string;
  size: number;
  root: Pickled;
  isBigEndian: boolean;
  storage(reference: Persistent): Storage;
  /** The second pickle of TorchScript, which holds the weights of a frozen module. */
  constants?: Archive;
  /** How many archives it lies inside. */
  level?: number;
}

export interface Storage {
  dtype: Dtype;
  bytes: ByteSource;
  /** Only in the legacy format, whose files end with values. */
  position?: Pick<StoredTensor, "file" | "begin">;
}

const MAX_LEVELS = 3;

/** The pickle or torch.save that some bytes of `outer` are. Undefined if they start like neither. */
export function nestedArchive(outer: Archive, { storedSize, source }: Bytes): Archive | undefined {
  const level = (outer.level ?? 0) + 1;
  if (storedSize < 8 || level > MAX_LEVELS) return undefined;
  const [first, second = 0] = readBytes(source, 0, 2);
  if (first === 0x50 && second === 0x4b) return { ...readZipArchive(source), level };
  const isPickle = first === 0x80 && second >= 2 && second <= 5;
  return isPickle ? { ...readPickleArchive(source), level } : undefined;
}

export function readZipArchive(source: ByteSource): Archive {
  const { name, size } = source;
  const entries = readZip(source);
  // The top folder keeps the name that the file had when it was saved.
  const pickleName = [...entries.keys()].find((entry) => /^[^/]*\/data\.pkl$/.test(entry));
  if (pickleName === undefined) throw withoutPickle(name, [...entries.keys()]);
  const top = pickleName.slice(0, -"data.pkl".length);
  const read = (stem: string): Archive => ({
    name,
    format: "torch.save",
    size,
    root: unpickle(new Cursor(entries.get(`${top}${stem}.pkl`) as ByteSource)),
    isBigEndian: entries.get(`${top}byteorder`)?.size === "big".length,
    storage(reference) {
      const { dtype, key } = parseReference(name, reference);
      const bytes = entries.get(`${top}${stem}/${key}`);
      if (bytes) return { dtype, bytes };
      throw damaged("missing-storage", name, `the values of its storage ${key} are not in it`);
    },
  });
  const constants = entries.has(`${top}constants.pkl`)
    ? { ...read("constants"), level: 1 }
    : undefined;
  return { ...read("data"), constants };
}

function withoutPickle(name: string, entries: string[]): Failure {
  if (entries.some((entry) => /^[^/]*\/(version|byteorder)$/.test(entry))) {
    return new Failure(
      "failed-save",
      `${name} holds nothing: torch.save failed while pickling, and closed the file. See the trainer's log for the object that it could not pickle, and use an earlier checkpoint.`,
    );
  }
  return new Failure(
    "unsupported",
    `${name} is a zip archive, but not one that torch.save wrote. Unpack it, and open what is inside.`,
  );
}

const LEGACY_MAGIC = 0x1950a86a20f9469cfc6cn;

/** Five pickles, then each storage as a count of items and their bytes. Or just one bare pickle. */
export function readPickleArchive(source: ByteSource): Archive {
  const { name, size } = source;
  const cursor = new Cursor(source);
  const storages = new Map<Pickled, { begin: number; whole: ByteSource }>();
  let root = unpickle(cursor);
  const isLegacy = root === LEGACY_MAGIC;
  if (isLegacy) {
    unpickle(cursor); // the format's version
    unpickle(cursor); // the writer's system
    const references: Persistent[] = [];
    root = unpickle(cursor, references);
    const dtypes = new Map<Pickled, Dtype>();
    for (const reference of references) {
      if (Array.isArray(reference.id) && reference.id[0] === "module") continue;
      const { key, dtype } = parseReference(name, reference);
      dtypes.set(key, dtype);
    }
    const keys = unpickle(cursor);
    let at = cursor.position;
    for (const key of Array.isArray(keys) ? keys : []) {
      const dtype = dtypes.get(key);
      if (!dtype) throw damaged("invalid-pickle", name, "it lists a storage that nothing uses");
      if (at + 8 > size) throw truncated(source, "the rest of its storages");
      const count = new DataView(readBytes(source, at, 8).buffer).getBigUint64(0, true);
      const length = (Number(count) * dtype.bits) / 8;
      storages.set(key, { begin: at + 8, whole: slice(source, at + 8, length) });
      at += 8 + length;
      if (at > size) throw truncated(source, `at least ${at.toLocaleString("en-US")}`);
    }
  }
  return {
    name,
    format: isLegacy ? "torch.save (legacy)" : "pickle",
    size,
    root,
    isBigEndian: false,
    storage(reference) {
      const { dtype, key, firstItem } = parseReference(name, reference);
      const { whole, begin } = storages.get(key) ?? {};
      const skipped = (firstItem * dtype.bits) / 8;
      if (whole) {
        const bytes = slice(whole, skipped, whole.size - skipped);
        return { dtype, bytes, position: { file: source, begin } };
      }
      throw damaged("missing-storage", name, `the values of its storage ${key} are not in it`);
    },
  };
}

const STORAGE_DTYPES = new Map(
  Object.entries({
    Untyped: "uint8",
    Byte: "uint8",
    Char: "int8",
    Short: "int16",
    Int: "int32",
    Long: "int64",
    Half: "float16",
    Float: "float32",
    Double: "float64",
    ComplexFloat: "complex64",
    ComplexDouble: "complex128",
    QUInt4x2: "uint8",
    QUInt2x4: "uint8",
  }),
);

/** ("storage", class, key, device, length), and in old files a view of it: (key, offset, length). */
function parseReference(file: string, { id }: Persistent) {
  const [tag, type, key, , , view] = Array.isArray(id) ? id : [];
  if (
    tag !== "storage" ||
    !(type instanceof Global) ||
    typeof key === "object" ||
    key === undefined
  ) {
    throw damaged("invalid-pickle", file, "it refers to something that is not a storage");
  }
  const stem = type.name.replace(/Storage$/, "");
  return {
    key,
    dtype: dtypeNamed(STORAGE_DTYPES.get(stem) ?? stem.toLowerCase(), file),
    firstItem: Array.isArray(view) && isSize(view[1]) ? view[1] : 0,
  };
}
