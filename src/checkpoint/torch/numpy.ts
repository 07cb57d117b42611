// NumPy's arrays and scalars, which carry their values in the pickle itself.
import { DTYPES, type Dtype } from "../../numeric/dtypes";
import { byteLength, elementCount, readElements } from "../../numeric/tensor";
import { type StoredTensor, withoutValues } from "../checkpoint";
import { findDtype } from "../dtype-names";
import { damaged } from "../failures";
import { isShape, isSize } from "../limits";
import { rowMajorStrides } from "../views/blocks";
import { readView } from "../views/strided";
import { bytesOf } from "./bytes";
import { adjusted } from "./encoding";
import { Global, Instance, itemsOf, type Pickled } from "./pickled";

const KINDS: Record<string, string> = { f: "float", i: "int", u: "uint", c: "complex" };
/** Objects are walked like a list. Text and times cannot be NaN or Inf. */
const NO_NUMBERS = /^[OUSMm]/;

const isNumpys = ({ callee }: Instance) =>
  callee instanceof Global && /^numpy(\.|$)/.test(callee.module);

/** The array of numbers that `call` builds, with no name yet. Undefined if it builds none. */
export function arrayOf(file: string, call: Instance): StoredTensor | undefined {
  const fields = fieldsOf(call);
  if (!fields || NO_NUMBERS.test(codeOf(fields.type))) return undefined;
  const { shape, type, data, axes } = fields;
  if (!isShape(shape) || !isSize(elementCount(shape))) {
    throw damaged("invalid-tensor", file, "an array has no valid shape");
  }
  const dtype = dtypeOf(type);
  const tensor = { name: "", dtype: dtype ?? DTYPES.uint8, shape };
  if (!dtype) return withoutValues(tensor, `Ulpscope does not read NumPy's ${codeOf(type)}`);
  if (elementCount(shape) === 0) return { ...tensor, readInto() {} };
  const bytes = bytesOf(file, data);
  if (!bytes) return withoutValues(tensor, "its bytes are not in the form that Python 3 writes");
  if (bytes.storedSize < byteLength(tensor) || axes.some((it) => it >= shape.length)) {
    throw damaged("invalid-tensor", file, "an array has fewer bytes than its shape needs");
  }

  const strides = rowMajorStrides(shape);
  rowMajorStrides(axes.map((axis) => shape[axis] as number)).forEach((stride, place) => {
    strides[axes[place] as number] = stride;
  });
  const read = readView(bytes.source, { shape, strides, offset: 0, itemBytes: dtype.bits / 8 });
  return { ...tensor, readInto: isBigEndian(type) ? adjusted(read, true, dtype) : read };
}

/** Whether it is an array or a scalar of strings or times. */
export function holdsText(call: Instance): boolean {
  const type = call.kind === "scalar" && isNumpys(call) ? call.args[0] : fieldsOf(call)?.type;
  return /^[USMm]\d/.test(codeOf(type));
}

/** `axes` go from the slowest in memory to the fastest. Row-major order needs none. */
function fieldsOf(call: Instance) {
  if (!isNumpys(call)) return undefined;
  const reversed = (shape: Pickled | undefined) => [...(itemsOf(shape) ?? []).keys()].reverse();
  if (/^_(ma)?reconstruct$/.test(call.kind) && Array.isArray(call.state)) {
    const [, shape, type, isFortran, data] = call.state;
    return { shape, type, data, axes: isFortran ? reversed(shape) : [] };
  }
  if (call.kind !== "_frombuffer") return undefined;
  const [data, type, shape, order, axes] = call.args;
  if (order === "K" && isShape(axes) && isShape(shape)) {
    // Here the shape is given in the order of memory, and is transposed by `axes`.
    const inMemory = [...axes.keys()].map((axis) => axes.indexOf(axis));
    const own = inMemory.includes(-1) ? undefined : axes.map((axis) => shape[axis] ?? null);
    return { shape: own, type, data, axes: inMemory };
  }
  return { shape, type, data, axes: order === "F" ? reversed(shape) : [] };
}

/** The value of a NumPy scalar, such as `np.float32(0)`. */
export function scalarOf(value: Pickled): number | bigint | boolean | undefined {
  if (!(value instanceof Instance) || value.kind !== "scalar" || !isNumpys(value)) return undefined;
  const [type, data] = value.args;
  const [dtype, bytes] = [dtypeOf(type), bytesOf("", data)];
  if (!dtype || bytes?.storedSize !== dtype.bits / 8) return undefined;
  const [element] = readElements({ ...bytes.source, dtype, shape: [] }, 0, 1);
  if (Array.isArray(element)) return element.some(Number.isNaN) ? NaN : undefined;
  return dtype === DTYPES.bool ? Boolean(element) : element;
}

/** "f4", or the name of a type from ml_dtypes. */
function codeOf(type: Pickled | undefined): string {
  const code = type instanceof Instance ? type.args[0] : undefined;
  if (code instanceof Global) return code.name;
  return typeof code === "string" ? code : "dtype";
}

function dtypeOf(type: Pickled | undefined): Dtype | undefined {
  const code = codeOf(type);
  const [, kind = "", width] = /^([fiuc])(\d+)$/.exec(code) ?? [];
  const name = width ? `${KINDS[kind]}${8 * Number(width)}` : code.replace(/^b1$/, "bool");
  const dtype = findDtype(name);
  return dtype && dtype.bits >= 8 ? dtype : undefined;
}

function isBigEndian(type: Pickled | undefined): boolean {
  return type instanceof Instance && itemsOf(type.state)?.[1] === ">";
}
