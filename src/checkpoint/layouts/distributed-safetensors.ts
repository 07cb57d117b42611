// What torch's HuggingFaceStorageWriter leaves with `save_distributed`: safetensors from each rank,
// whose metadata says where in the whole tensor each chunk begins.
import { elementCount } from "../../numeric/tensor";
import { finding } from "../audit/finding";
import { addDefects, type Checkpoint, emptyCheckpoint, type StoredTensor } from "../checkpoint";
import { damaged, unfinished } from "../failures";
import { isObject, optionalJson } from "../json";
import { isShape } from "../limits";
import { readFile } from "../open-file";
import { type Folder, listedFile, memorySource } from "../source";
import { assembled, type Chunk } from "../views/joined";
import { INDEX } from "./file-names";

const RANKS_FILE = /^shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors$/;

export function isDistributedSafetensors(files: string[]): boolean {
  return files.some((file) => RANKS_FILE.test(file)) && !files.some((file) => INDEX.test(file));
}

export function readDistributedSafetensors(folder: Folder): Checkpoint {
  const whole = emptyCheckpoint(folder.name, "torch.distributed.checkpoint");
  const byName = new Map<string, { first: StoredTensor; chunks: Map<string, Chunk> }>();
  for (const file of folder.files().filter((it) => RANKS_FILE.test(it))) {
    const { tensors, metadata, size } = readFile(listedFile(folder, file));
    const text = new TextEncoder().encode(metadata.get("DCP_SHARDING_INFO"));
    const places = optionalJson(memorySource(file, text));
    whole.size += size;
    for (const tensor of tensors) {
      const { name, dtype, shape, readInto } = tensor;
      const { first, chunks } = byName.get(name) ?? { first: tensor, chunks: new Map() };
      byName.set(name, { first, chunks });
      const place = places[name];
      const start = isObject(place) ? place.saved_offsets : undefined;
      const fits = isShape(start) && [shape, first.shape].every((it) => it.length === start.length);
      if (!fits || dtype !== first.dtype || dtype.bits < 8) {
        throw damaged("invalid-metadata", file, `it does not say where its "${name}" belongs`);
      }
      if (elementCount(shape) > 0) chunks.set(start.join(), { start, size: shape, readInto });
    }
  }
  for (const [name, { first, chunks }] of byName) {
    const all = [...chunks.values()];
    const shape = first.shape.map((own, axis) =>
      all.reduce((end, it) => Math.max(end, (it.start[axis] ?? 0) + (it.size[axis] ?? 0)), own),
    );
    if (all.reduce((sum, { size }) => sum + elementCount(size), 0) !== elementCount(shape)) {
      throw unfinished("missing-shard", folder.name, `the chunks of "${name}" do not add up to it`);
    }
    const { dtype } = first;
    whole.tensors.push({ name, dtype, shape, readInto: assembled(shape, dtype.bits / 8, all) });
  }
  return addDefects(whole, [
    finding({
      kind: "not-checked",
      severity: "info",
      message:
        "These files do not record how many ranks wrote them or how large each tensor is, so a missing last rank would not show.",
      fix: "See that there is a shard-* file from every rank, or consolidate them and audit the result.",
    }),
  ]);
}
