import type { Dtype } from "../../numeric/dtypes";
import type { ReadInto } from "../views/blocks";
import { dig, type Pickled } from "./pickled";

/** Applies the byte order, and the negation and conjugation that torch leaves pending. */
export function adjusted(
  read: ReadInto,
  isBigEndian: boolean,
  dtype: Dtype,
  flags?: Pickled,
): ReadInto {
  const width = dtype.bits / (dtype.kind === "complex" ? 16 : 8);
  const negates = dtype.kind !== "integer" && dig(flags, "neg") === true;
  const conjugates = dtype.kind === "complex" && dig(flags, "conj") === true;
  return (target, offset) => {
    read(target, offset);
    for (let at = 0; at < target.length; at += width) {
      if (isBigEndian) target.subarray(at, at + width).reverse();
      const isImaginary = (offset + at) % (2 * width) !== 0;
      const sign = at + width - 1;
      if (negates !== (conjugates && isImaginary)) target[sign] = (target[sign] as number) ^ 0x80;
    }
  };
}
