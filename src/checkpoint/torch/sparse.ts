import { Failure } from "../../failure";
import { DTYPES } from "../../numeric/dtypes";
import { byteLength, elementCount, readElements, type Tensor } from "../../numeric/tensor";
import { type StoredTensor, withoutValues } from "../checkpoint";
import { damaged } from "../failures";
import { LIMITS } from "../limits";
import { dot, readBySlabs, rowMajorStrides } from "../views/blocks";

/** A sparse tensor's indices and values are held in memory while a slab of it is filled. */
const MAX_STORED = 2 ** 22;

/** Describes a sparse tensor as the dense one that it stands for. */
export function densely(
  file: string,
  layout: string,
  indices: Tensor[],
  values: Tensor,
  shape: number[],
): StoredTensor {
  const { dtype } = values;
  const tensor = { name: "", dtype, shape, layout };
  const isMatrix = /^sparse_cs[rc]$/.test(layout) && indices.every((it) => it.shape.length === 1);
  if ((layout !== "sparse_coo" && !isMatrix) || dtype.bits < 8) {
    return withoutValues(tensor, `Ulpscope does not expand this ${layout} layout`);
  }
  const stored = Math.max(...[values, ...indices].map((it) => elementCount(it.shape)));
  if (stored > MAX_STORED || elementCount(shape) > LIMITS.impliedValues) {
    return withoutValues(tensor, "it is too large to describe densely");
  }

  const itemBytes = dtype.bits / 8;
  const strides = rowMajorStrides(shape);
  const perEntry = elementCount(values.shape.slice(1));
  const readInto = readBySlabs(shape, itemBytes, (slab, bytes) => {
    const source = new Uint8Array(byteLength(values));
    values.readInto(source, 0);
    const first = dot(slab.start, strides);
    const starts = entryStarts(
      layout,
      indices,
      strides,
      perEntry && elementCount(values.shape) / perEntry,
    );
    starts.forEach((start, entry) => {
      if (!(start >= 0 && start + perEntry <= elementCount(shape))) {
        throw damaged("invalid-tensor", file, "a sparse tensor has an index outside its shape");
      }
      const end = Math.min(start + perEntry, first + bytes.length / itemBytes);
      for (let index = Math.max(start, first); index < end; index++) {
        const from = (entry * perEntry + index - start) * itemBytes;
        add(values, bytes, (index - first) * itemBytes, source.subarray(from, from + itemBytes));
      }
    });
  });
  return { ...tensor, readInto };
}

/** The dense index at which each stored entry begins. */
function entryStarts(layout: string, indices: Tensor[], strides: number[], count: number) {
  const [first = [], second = []] = indices.map((it) => readElements(it, 0, Infinity).map(Number));
  const starts = new Float64Array(count);
  if (layout === "sparse_coo") {
    first.forEach((index, at) => {
      starts[at % count] =
        (starts[at % count] ?? 0) + index * (strides[Math.floor(at / count)] ?? NaN);
    });
    return starts;
  }
  const [rows = NaN, columns = NaN] = strides;
  const [outer, inner] = layout === "sparse_csr" ? [rows, columns] : [columns, rows];
  let line = 0;
  return starts.map((_, entry) => {
    while ((first[line + 1] ?? Infinity) <= entry) line++;
    return line * outer + (second[entry] ?? NaN) * inner;
  });
}

/** An uncoalesced tensor, such as a sparse gradient, holds an index twice to mean the sum. */
function add({ dtype }: Tensor, bytes: Uint8Array, at: number, item: Uint8Array): void {
  const view = new DataView(bytes.buffer);
  const before = dtype.read(view, at * 8);
  bytes.set(item, at);
  if ([before].flat().every((part) => Number(part) === 0)) return;
  const sum = Number(before) + Number(dtype.read(view, at * 8));
  if (dtype === DTYPES.float32) view.setFloat32(at, sum, true);
  else if (dtype === DTYPES.float64) view.setFloat64(at, sum, true);
  else if (dtype === DTYPES.int64) view.setBigInt64(at, BigInt(sum), true);
  else if (dtype === DTYPES.int32) view.setInt32(at, sum, true);
  else throw repeatedIndex(dtype.name);
}

function repeatedIndex(dtype: string): Failure {
  return new Failure(
    "unsupported",
    `A sparse ${dtype} tensor repeats an index. Save it after calling coalesce().`,
  );
}
