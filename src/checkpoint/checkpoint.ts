import { Failure } from "../failure";
import { byteLength, type Tensor } from "../numeric/tensor";

/** What every reader gives. Opening one reads no tensor's values. */
export interface Checkpoint {
  name: string;
  format: string;
  /** In bytes. */
  size: number;
  metadata: Map<string, string>;
  tensors: Tensor[];
}

/** A checkpoint as plain data, which can go to another thread or to a page. */
export interface Listing extends Pick<Checkpoint, "name" | "format" | "size"> {
  metadata: [key: string, value: string][];
  tensors: TensorEntry[];
}

export interface TensorEntry extends Pick<Tensor, "name" | "shape"> {
  dtype: string;
  bytes: number;
}

export function toListing({ name, format, size, metadata, tensors }: Checkpoint): Listing {
  return { name, format, size, metadata: [...metadata], tensors: tensors.map(toEntry) };
}

function toEntry(tensor: Tensor): TensorEntry {
  const { name, dtype, shape } = tensor;
  return { name, dtype: dtype.name, shape, bytes: byteLength(tensor) };
}

export function tensorNamed(checkpoint: Checkpoint, name: string): Tensor {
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
