import { Failure } from "../failure";
import { byteLength, type Tensor } from "../numeric/tensor";
import type { AuditFinding } from "./audit/finding";
import type { ByteSource } from "./source";

/** What every reader gives. Opening one reads no tensor's values. */
export interface Checkpoint {
  name: string;
  format: string;
  /** In bytes. */
  size: number;
  /** What is saved beside the tensors, as text under dotted names: `scaler.scale`. */
  metadata: Map<string, string>;
  tensors: StoredTensor[];
  /** Audited, but not listed: what a module's `state_dict` leaves out, and the like. */
  unlisted?: StoredTensor[];
  /** Other copies of the weights in its folder, such as an fp16 variant. Only an audit opens them. */
  copies?: { name: string; open(): Checkpoint }[];
  /** Files that end with values, and hold chunks of the listed tensors. Only an audit asks for them. */
  chunkFiles?: [file: ByteSource, chunks: () => StoredTensor[]][];
  /** The files that one save wrote side by side. Only an audit compares them. */
  shards?: Shard[];
  /** What the reader found wrong, but could read past. */
  defects?: AuditFinding[];
  /** The `quantization_config` of the config.json beside it. */
  quantization?: Record<string, unknown>;
}

export interface Shard {
  file: ByteSource;
  /** Each tensor that it holds values of, and how many. */
  parts: { tensor: StoredTensor; values: number }[];
  /** The file in its place in the save before. */
  earlier(): { save: string; file: ByteSource } | undefined;
}

export interface StoredTensor extends Tensor {
  /** Why there are no values to read, as the end of "It has no values here, because …". */
  absent?: string;
  /** Where the values live, when that is worth telling: "offloaded to /tmp/w.dat". */
  where?: string;
  /** For numbered optimizer state: the parameter that it belongs to, where that is certain. */
  parameter?: string;
  /** Equal for tensors that start at one place in memory, as tied weights do. Where it is known. */
  storage?: string;
  /** Torch's name for a sparse layout. The values are described densely. */
  layout?: string;
  /** The dtype under which an offload index will read the values back. */
  offloadDtype?: string;
  /** The scales that one of torch's quantized tensors carries inside it. */
  affine?: { scale: Tensor; zeroPoint: Tensor };
  /** Where its values begin, in a format that has nothing after them to show that all were written. */
  file?: ByteSource;
  begin?: number;
  /** Whether its storage matches the saved checksum, in a format that has one. */
  isIntact?: ByteSource["isIntact"];
  /** It is a Python number, or a list of them, and no tensor. */
  isPythonNumbers?: boolean;
  /** It is loaded into a model with the tensors beside it, whatever its name suggests. */
  isInStateDict?: boolean;
}

/** A checkpoint as plain data, which can go to another thread or to a page. */
export interface Listing extends Pick<Checkpoint, "name" | "format" | "size"> {
  metadata: [key: string, value: string][];
  tensors: TensorEntry[];
}

/** What is known before the entries, of which `count` will follow. */
export type Header = Omit<Listing, "tensors"> & { count: number; step?: number };

export interface TensorEntry
  extends Omit<
    StoredTensor,
    | "dtype"
    | "readInto"
    | "isIntact"
    | "affine"
    | "file"
    | "begin"
    | "isPythonNumbers"
    | "isInStateDict"
  > {
  dtype: string;
  bytes: number;
  /** How a quantized weight gives real values: "× weight_scale". */
  scales?: string;
}

export function toHeader({ name, format, size, metadata, tensors }: Checkpoint): Header {
  return { name, format, size, metadata: [...metadata], count: tensors.length };
}

export function toEntry(tensor: StoredTensor): TensorEntry {
  const { name, dtype, shape, absent, where, layout, parameter } = tensor;
  const entry: TensorEntry = { name, dtype: dtype.name, shape, bytes: byteLength(tensor) };
  // Set one by one, so that 200,000 entries do not each carry four undefined fields.
  if (absent) entry.absent = absent;
  if (where) entry.where = where;
  if (layout) entry.layout = layout;
  if (parameter) entry.parameter = parameter;
  return entry;
}

export function withoutValues(tensor: Omit<StoredTensor, "readInto">, why: string): StoredTensor {
  return {
    ...tensor,
    absent: why,
    readInto() {
      throw new Failure("no-values", `This tensor has no values here, because ${why}.`);
    },
  };
}

/** Adds a part's tensors and metadata to `whole`, under `prefix`. */
export function include(
  whole: Checkpoint,
  part: Omit<Checkpoint, "name" | "format" | "quantization">,
  prefix = "",
): void {
  const renamed = (it: StoredTensor) => (prefix ? { ...it, name: dotted(prefix, it.name) } : it);
  for (const tensor of part.tensors) whole.tensors.push(renamed(tensor));
  for (const tensor of part.unlisted ?? []) {
    whole.unlisted ??= [];
    whole.unlisted.push(renamed(tensor));
  }
  for (const copy of part.copies ?? []) {
    whole.copies ??= [];
    whole.copies.push({ ...copy, name: prefix ? `${prefix}/${copy.name}` : copy.name });
  }
  if (part.chunkFiles) whole.chunkFiles = [...(whole.chunkFiles ?? []), ...part.chunkFiles];
  if (part.shards) whole.shards = [...(whole.shards ?? []), ...part.shards];
  for (const [key, value] of part.metadata) whole.metadata.set(dotted(prefix, key), value);
  whole.size += part.size;
  if (part.defects) addDefects(whole, part.defects);
}

export function addDefects(checkpoint: Checkpoint, defects: AuditFinding[]): Checkpoint {
  checkpoint.defects = [...(checkpoint.defects ?? []), ...defects];
  return checkpoint;
}

export function emptyCheckpoint(name: string, format: string): Checkpoint {
  return { name, format, size: 0, metadata: new Map(), tensors: [] };
}

export function dotted(prefix: string, name: string): string {
  return prefix && name ? `${prefix}.${name}` : prefix || name;
}

export function tensorNamed(checkpoint: Checkpoint, name: string): StoredTensor {
  const tensor = checkpoint.tensors.find((candidate) => candidate.name === name);
  if (tensor) return tensor;
  const similar = checkpoint.tensors
    .filter((candidate) => candidate.name.toLowerCase().includes(name.toLowerCase()))
    .slice(0, 3)
    .map((candidate) => `"${candidate.name}"`);
  const hint =
    similar.length > 0
      ? `Did you mean ${similar.join(" or ")}?`
      : "`ulpscope inspect` lists the names.";
  throw new Failure("unknown-tensor", `${checkpoint.name} has no tensor "${name}". ${hint}`);
}
