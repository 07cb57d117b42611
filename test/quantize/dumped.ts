import { readFileSync } from "node:fs";
import { expect } from "vitest";
import { type Checkpoint, tensorNamed } from "../../src/checkpoint/checkpoint";
import { openCheckpoint } from "../../src/checkpoint/open";
import { memorySource } from "../../src/checkpoint/source";
import { decode } from "../../src/numeric/rounding";
import { elementCount } from "../../src/numeric/tensor";
import { recipeNamed } from "../../src/quantize/catalog";
import { dumpQuantized, type WriteAt } from "../../src/quantize/dump";
import { differences, kernels, noProgress, valuesOf } from "../numeric/tensors";

export function openFile(path: string): Checkpoint {
  return openCheckpoint(memorySource(path, readFileSync(path)));
}

/** Compares our dump of `input/<input>` with the library's `<recipe>/<input>/...`. */
export function expectSameBits(
  vectors: Checkpoint,
  recipeName: string,
  input: string,
  offsets = [16, 48, 64],
): void {
  const recipe = recipeNamed(recipeName, { offsets });
  const tensor = tensorNamed(vectors, `input/${input}`);
  const file = new Uint8Array(1024 + 8 * elementCount(tensor.shape));
  let size = 0;
  const write: WriteAt = (data, position) => {
    file.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), position);
    size = Math.max(size, position + data.byteLength);
  };
  dumpQuantized(kernels, tensor, recipe, write, noProgress);
  const dump = openCheckpoint(memorySource("dump", file.subarray(0, size)));

  // Decoding loses nothing but the difference between one NaN code and another.
  const values = (checkpoint: Checkpoint, prefix: string) => {
    const scales = checkpoint.tensors.find(({ name }) => name === `${prefix}scales`);
    const codes = valuesOf(tensorNamed(checkpoint, `${prefix}codes`));
    return codes.map((code) => decode(recipe.format, code)).concat(scales ? valuesOf(scales) : []);
  };
  expect(differences(values(dump, ""), values(vectors, `${recipeName}/${input}/`))).toEqual([]);
}
