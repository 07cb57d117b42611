// Torch pickles a tensor as a call to one of the `_rebuild_*` functions of torch/_utils.py.
import { DTYPES, type Dtype } from "../../numeric/dtypes";
import { elementCount, type Tensor } from "../../numeric/tensor";
import { type StoredTensor, withoutValues } from "../checkpoint";
import { dtypeNamed, unpaired } from "../dtype-names";
import { damaged } from "../failures";
import { isShape, isSize, LIMITS } from "../limits";
import { memorySource } from "../source";
import { reach, readView } from "../views/strided";
import { type Archive, nestedArchive, type Storage } from "./archive";
import { bytesOf } from "./bytes";
import { adjusted } from "./encoding";
import { arrayOf } from "./numpy";
import { Global, Instance, itemsOf, Persistent, type Pickled } from "./pickled";
import { densely } from "./sparse";

type Args = (Pickled | undefined)[];

export const ON_META = "it was on the meta device when it was saved";

/** The tensor that `value` describes, with no name yet. Undefined if it describes none. */
export function tensorOf(archive: Archive, value: Pickled | undefined): StoredTensor | undefined {
  if (value instanceof Persistent) return wholeStorage(archive, value);
  const call = unwrapped(value);
  return call && (REBUILDERS.get(call.kind)?.(archive, call.args) ?? arrayOf(archive.name, call));
}

/** Strips parameters and subclasses down to the call that builds their data. */
export function unwrapped(value: Pickled | undefined): Instance | undefined {
  // Counted, because a damaged pickle may wrap something in itself.
  for (let depth = 0; value instanceof Instance && depth < LIMITS.nesting; depth++) {
    const [inner, , innerArgs, state]: Args = value.args;
    if (/^_rebuild_(parameter|device_tensor_from_(cpu_tensor|numpy))/.test(value.kind)) {
      const hasState = value.kind.endsWith("with_state") && inner instanceof Instance;
      value = hasState ? Object.assign(new Instance(inner.callee, inner.args), { state }) : inner;
    } else if (value.kind.startsWith("_rebuild_from_type") && Array.isArray(innerArgs)) {
      value = Object.assign(new Instance(inner, innerArgs), { state });
    } else return value;
  }
  return undefined;
}

const REBUILDERS = new Map<string, (archive: Archive, args: Args) => StoredTensor>([
  ["_rebuild_tensor", (archive, args) => dense(archive, args)],
  ["_rebuild_tensor_v2", (archive, args) => dense(archive, args, undefined, args[6])],
  [
    "_rebuild_tensor_v3",
    (archive, args) => unpaired(dense(archive, args, dtypeOf(archive, args[6]), args[7])),
  ],
  ["_rebuild_qtensor", quantized],
  ["_rebuild_sparse_tensor", sparse],
  // Its values lie end to end in one buffer.
  ["_rebuild_nested_tensor", (archive, [buffer]) => part(archive, buffer)],
  ["_rebuild_meta_tensor_no_storage", (archive, args) => empty(archive, args, ON_META)],
]);

const invalid = ({ name }: Archive, defect: string) => damaged("invalid-tensor", name, defect);

export function dtypeOf({ name }: Pick<Archive, "name">, value: Pickled | undefined): Dtype {
  const dtype = value instanceof Global ? dtypeNamed(value.name, name) : undefined;
  if (dtype && dtype.bits >= 8) return dtype;
  throw damaged("invalid-tensor", name, "a tensor has no dtype");
}

export function shapeOf({ name }: Pick<Archive, "name">, value: Pickled | undefined): number[] {
  const shape = itemsOf(value);
  if (isShape(shape) && isSize(elementCount(shape))) return shape;
  throw damaged("invalid-tensor", name, "a tensor has no valid shape");
}

export function empty(archive: Archive, [dtype, size]: Args, why: string): StoredTensor {
  const tensor = { name: "", dtype: dtypeOf(archive, dtype), shape: shapeOf(archive, size) };
  return withoutValues(tensor, why);
}

function dense(archive: Archive, args: Args, asDtype?: Dtype, flags?: Pickled): StoredTensor {
  const [reference, offset, size, stride] = args;
  const storage = storageOf(archive, reference);
  const dtype = asDtype ?? storage.dtype;
  const shape = shapeOf(archive, size);
  const strides = itemsOf(stride);
  if (!isShape(strides) || strides.length !== shape.length || !isSize(offset) || dtype.bits < 8) {
    throw invalid(archive, "a tensor has no valid strides or offset");
  }
  const view = { shape, strides, offset, itemBytes: dtype.bits / 8 };
  if (reach(view) > storage.bytes.size) {
    throw invalid(archive, "a tensor reaches past the end of its storage");
  }
  // An archive inside another numbers its storages afresh.
  const key = reference instanceof Persistent && !archive.level && itemsOf(reference.id)?.[2];
  const place = key === false ? undefined : `${archive.name} ${key} ${offset}`;
  const { isIntact } = storage.bytes;
  const tensor = { name: "", dtype, shape, storage: place, isIntact, ...storage.position };
  if (elementCount(shape) > Math.max(LIMITS.impliedValues, storage.bytes.size)) {
    return withoutValues(tensor, "it repeats a few values too many times to go through");
  }
  const readInto = readView(storage.bytes, view);
  const isPlain = !archive.isBigEndian && !flags;
  return {
    ...tensor,
    readInto: isPlain ? readInto : adjusted(readInto, archive.isBigEndian, dtype, flags),
  };
}

/** Plain `pickle.dump` writes each storage as the bytes of a torch.save of its own. */
function storageOf(archive: Archive, reference: Pickled | undefined): Storage {
  if (reference instanceof Persistent) return archive.storage(reference);
  const bytes = reference instanceof Instance && bytesOf(archive.name, reference.args[0]);
  const nested = bytes ? nestedArchive(archive, bytes) : undefined;
  if (nested?.root instanceof Persistent) return nested.storage(nested.root);
  throw invalid(archive, "a tensor has no storage");
}

/** A storage that was saved by itself, or that a function unknown here would build a tensor on. */
function wholeStorage(archive: Archive, reference: Persistent): StoredTensor | undefined {
  const [tag, type] = itemsOf(reference.id) ?? [];
  if (tag !== "storage") return undefined;
  const { dtype, bytes } = archive.storage(reference);
  const tensor = { name: "", dtype, shape: [Math.floor((8 * bytes.size) / dtype.bits)] };
  // Torch saves an untyped storage as one of bytes.
  const isTyped = type instanceof Global && !/^(Untyped|Byte)/.test(type.name);
  return isTyped && !archive.isBigEndian
    ? { ...tensor, readInto: bytes.readInto }
    : withoutValues(tensor, "it is a bare storage, which does not say what its bytes mean");
}

/** A plain tensor inside another's description. */
function part(archive: Archive, value: Pickled | undefined): StoredTensor {
  const isPlain = unwrapped(value)?.kind.startsWith("_rebuild_tensor");
  const tensor = isPlain && tensorOf(archive, value);
  if (tensor) return tensor;
  throw invalid(archive, "a tensor lacks one of its parts");
}

function quantized(archive: Archive, args: Args): StoredTensor {
  const [reference, , size, , parameters] = args;
  const type = reference instanceof Persistent && itemsOf(reference.id)?.[1];
  if (type instanceof Global && /\dx\d/.test(type.name)) {
    const tensor = { name: "", dtype: DTYPES.uint8, shape: shapeOf(archive, size) };
    return withoutValues(tensor, `Ulpscope cannot unpack ${type.name}`);
  }
  const tensor = dense(archive, args);
  const [, scale, zeroPoint, axis] = itemsOf(parameters) ?? [];
  const spread = (value: Pickled | undefined): Tensor => {
    if (typeof value === "number") {
      const { readInto } = memorySource("", new Uint8Array(Float64Array.of(value).buffer));
      return { name: "", dtype: DTYPES.float64, shape: [], readInto };
    }
    const perChannel = part(archive, value);
    const count = elementCount(perChannel.shape);
    return { ...perChannel, shape: tensor.shape.map((_, it) => (it === axis ? count : 1)) };
  };
  return { ...tensor, affine: { scale: spread(scale), zeroPoint: spread(zeroPoint) } };
}

function sparse(archive: Archive, [layoutCall, data]: Args): StoredTensor {
  const label = layoutCall instanceof Instance ? layoutCall.args[0] : undefined;
  const layout = typeof label === "string" ? label.replace("torch.", "") : "sparse";
  const fields = itemsOf(data) ?? [];
  const indexCount = layout === "sparse_coo" ? 1 : 2;
  const indices = fields.slice(0, indexCount).map((field) => part(archive, field));
  const values = part(archive, fields[indexCount]);
  return densely(archive.name, layout, indices, values, shapeOf(archive, fields[indexCount + 1]));
}
