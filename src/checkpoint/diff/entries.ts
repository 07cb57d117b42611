// A checkpoint as a comparison sees it: a quantized weight and its scales are one entry.
import type { Kernels } from "../../numeric/kernels";
import type { Tensor } from "../../numeric/tensor";
import type { Checkpoint, StoredTensor } from "../checkpoint";
import { dequantized, fits, quantizedWeights } from "../scales";
import type { Quantized } from "../schemes/scheme";

export interface Entry {
  /** For a quantized weight, the name that it had before. */
  name: string;
  stored: StoredTensor;
  /** A quantized weight's scales and the like. Undefined for any other tensor. */
  parts?: StoredTensor[];
  /** The real values. Undefined if they are not known, and then `obstacle` says why. */
  values?: Tensor;
  obstacle?: string;
}

export function entriesOf(kernels: Kernels, checkpoint: Checkpoint): Entry[] {
  const quantized = new Map(quantizedWeights(checkpoint).map((it) => [it.stored, it]));
  const parts = new Set([...quantized.values()].flatMap((it) => it.parts));
  return checkpoint.tensors
    .filter((tensor) => !parts.has(tensor))
    .map((stored) => {
      const weight = quantized.get(stored);
      return weight ? quantizedEntry(kernels, weight) : plainEntry(stored);
    });
}

function quantizedEntry(kernels: Kernels, { scaled, obstacle, ...entry }: Quantized): Entry {
  if (scaled && fits(scaled) && !obstacle)
    return { ...entry, values: dequantized(kernels, scaled) };
  return { ...entry, obstacle: obstacle ?? "its scale fits no block size" };
}

function plainEntry(stored: StoredTensor): Entry {
  const { dtype, shape, absent } = stored;
  // The bias of one of torch's quantized layers is second in a tuple.
  const name = stored.name.replace(/_packed_params\._packed_params\.1$/, "bias");
  if (absent) return { name, stored, obstacle: absent };
  const isCodes = /^u?int(8|32)$/.test(dtype.name) && shape.length >= 2 && /weight$/.test(name);
  if (isCodes) return { name, stored, parts: [], obstacle: noScale(stored) };
  return { name, stored, values: stored };
}

export const noScale = ({ dtype }: Tensor) => `it is stored as ${dtype.name} with no known scale`;
