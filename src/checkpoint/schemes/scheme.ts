// What a quantizing library's way of storing a weight is read into.
import { DTYPES } from "../../numeric/dtypes";
import type { Tensor } from "../../numeric/tensor";
import type { Checkpoint, StoredTensor } from "../checkpoint";

/** One step from stored values to real ones. Each of its values serves a block of the weight. */
export interface Factor {
  operation: "subtract" | "multiply" | "divide";
  tensor: Tensor;
  /** A block's size along each of the weight's dimensions. Undefined if the shapes do not fit. */
  block?: number[];
  /** The blocks are cut from the flattened weight, so `block` has one size. */
  isFlat?: true;
}

export interface Scaled {
  /** Packed 4-bit values are unpacked. */
  codes: Tensor;
  factors: Factor[];
}

export interface Quantized {
  /** The name that the weight had before it was quantized. */
  name: string;
  /** The tensor that holds the codes. */
  stored: StoredTensor;
  /** The other tensors that belong to it, such as its scales. */
  parts: StoredTensor[];
  scaled?: Scaled;
  /** Why its real values are not known, as the end of "Not compared, because …". */
  obstacle?: string;
}

export interface Lookup {
  checkpoint: Checkpoint;
  /** The first of these tensors that is there and has values. */
  find(...names: string[]): StoredTensor | undefined;
  /** The tensors directly under a dotted name. */
  under(name: string): StoredTensor[];
}

/** Recognises one library's codes by their name. Gives nothing for any other tensor. */
export type Scheme = (stored: StoredTensor, lookup: Lookup) => Quantized | undefined;

export const present = <Item>(...items: (Item | undefined)[]) =>
  items.filter((it) => it !== undefined);

/** MX scales are often saved as plain bytes. */
export function asScale(tensor: Tensor): Tensor {
  return tensor.dtype === DTYPES.uint8 ? { ...tensor, dtype: DTYPES.float8_e8m0fnu } : tensor;
}

/** A float32 tensor whose values `fill` works out, from index `start` on. */
export function computed(
  { name, shape }: Pick<Tensor, "name" | "shape">,
  fill: (values: Float32Array, start: number) => void,
): Tensor {
  return {
    name,
    dtype: DTYPES.float32,
    shape,
    readInto(target, offset) {
      const values = new Float32Array(target.length / 4);
      fill(values, offset / 4);
      // Only now, since `target` may be the kernels' own memory.
      target.set(new Uint8Array(values.buffer));
    },
  };
}
