import { byteLength, type Tensor } from "../numeric/tensor";
import { LENGTH_BYTES, SAFETENSORS_DTYPES } from "./safetensors";

type Planned = Omit<Tensor, "readInto">;

export interface SafetensorsPlan {
  /** Goes at the start of the file. */
  header: Uint8Array;
  /** Where in the file a planned tensor's value goes. */
  positionOf(tensor: Planned, index: number): number;
}

const TAGS = new Map([...SAFETENSORS_DTYPES].map(([tag, dtype]) => [dtype, tag]));

/** Lays out a file before its values exist, so that they can be written in pieces. */
export function planSafetensors(
  tensors: readonly Planned[],
  metadata: Record<string, string>,
): SafetensorsPlan {
  const begins = new Map<Planned, number>();
  let end = 0;
  const entries = tensors.map((tensor) => {
    const begin = end;
    begins.set(tensor, begin);
    end += byteLength(tensor);
    const entry = {
      dtype: TAGS.get(tensor.dtype),
      shape: tensor.shape,
      data_offsets: [begin, end],
    };
    return [tensor.name, entry];
  });
  const json = new TextEncoder().encode(
    JSON.stringify(Object.fromEntries([["__metadata__", metadata], ...entries])),
  );

  // Spaces pad the header so that the data starts aligned.
  const length = Math.ceil(json.length / 8) * 8;
  const header = new Uint8Array(LENGTH_BYTES + length).fill(" ".charCodeAt(0));
  new DataView(header.buffer).setBigUint64(0, BigInt(length), true);
  header.set(json, LENGTH_BYTES);
  return {
    header,
    positionOf: (tensor, index) =>
      header.length + (begins.get(tensor) as number) + (index * tensor.dtype.bits) / 8,
  };
}
