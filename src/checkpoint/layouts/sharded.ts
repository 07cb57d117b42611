// What `save_pretrained` writes for a large model: an index that maps each name to a shard.
import { elementCount } from "../../numeric/tensor";
import { finding, naming } from "../audit/finding";
import { addDefects, type Checkpoint, emptyCheckpoint, include } from "../checkpoint";
import { damaged, unfinished } from "../failures";
import { isObject, scalarsOf } from "../json";
import { readFile } from "../open-file";
import { sortedNames } from "../order";
import { type Folder, indexedFile } from "../source";
import { statedStep } from "../step";
import { earlierFile } from "../trainers/siblings";
import { differentSteps, halfReplaced } from "./mixed-saves";

export function readShards(
  folder: Folder,
  name: string,
  index: Record<string, unknown>,
): Checkpoint {
  const map = index.weight_map;
  if (!isObject(map) || !Object.values(map).every((file) => typeof file === "string")) {
    throw damaged("invalid-index", name, "its weight_map does not map names to files");
  }
  const shardOf = new Map(Object.entries(map as Record<string, string>));
  const whole = emptyCheckpoint(name, "sharded");
  const unlisted: { name: string }[] = [];
  const steps: [string, number | undefined][] = [];
  for (const file of new Set(shardOf.values())) {
    const source = indexedFile(folder, name, file);
    if (!source) throw unfinished("missing-shard", folder.name, `its shard ${file} is missing`);
    const shard = readFile(source);
    const tensors = shard.tensors.filter((tensor) => {
      const isListed = shardOf.get(tensor.name) === file;
      if (!isListed) unlisted.push(tensor);
      return isListed;
    });
    const parts = tensors.map((tensor) => ({ tensor, values: elementCount(tensor.shape) }));
    const earlier = () => earlierFile(folder, file);
    include(whole, { ...shard, tensors, shards: [{ file: source, parts, earlier }] });
    steps.push([file, statedStep(shard.metadata)]);
    whole.format = `sharded ${shard.format}`;
  }
  for (const [key, value] of scalarsOf(index.metadata)) whole.metadata.set(key, value);

  if (whole.tensors.length < shardOf.size) {
    const found = new Set(whole.tensors.map((tensor) => tensor.name));
    const [lost, file] = [...shardOf].find(([tensor]) => !found.has(tensor)) ?? [];
    const defect = `it puts "${lost}" in ${file}, which does not hold it, so the two may come from different saves`;
    throw damaged("index-mismatch", name, defect);
  }
  if (unlisted.length > 0) {
    const message = `The shards hold ${naming(unlisted)}, which ${name} does not list there. They may come from different saves.`;
    const fix = "Save the model again, into an empty folder.";
    addDefects(whole, [
      finding({ kind: "index-mismatch", severity: "warning", message, fix }, unlisted),
    ]);
  }
  const indexFile = folder.file(name);
  const shards = sortedNames([...new Set(shardOf.values())]).flatMap((it) => folder.file(it) ?? []);
  const mixed = [...differentSteps(steps), ...(indexFile ? halfReplaced(indexFile, shards) : [])];
  return mixed.length > 0 ? addDefects(whole, mixed) : whole;
}
