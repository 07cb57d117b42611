// A folder's weights, of which it may hold several copies.
import { addDefects, type Checkpoint } from "../checkpoint";
import { unfinished } from "../failures";
import { isObject, optionalJson, readJsonObject } from "../json";
import { readFile } from "../open-file";
import { sortedNames } from "../order";
import { type Folder, listedFile } from "../source";
import { INDEX, isModelFile, SHARD } from "./file-names";
import { shadowedShards } from "./mixed-saves";
import { readShards } from "./sharded";

/** Lists the copy that `from_pretrained` would load: safetensors, and no variant. */
export function readWeights(folder: Folder): Checkpoint | undefined {
  const files = sortedNames(folder.files());
  const rank = (file: string) =>
    (/^[^.]+\.\w+(\.index\.json)?$/.test(file) ? 0 : 4) +
    (file.includes(".safetensors") ? 0 : 2) +
    (INDEX.test(file) ? 1 : 0);
  const [chosen, ...others] = files
    .filter((it) => isModelFile(it) && !SHARD.test(it))
    .sort((a, b) => rank(a) - rank(b));
  const shards = files.filter((file) => SHARD.test(file));
  const noIndex = (what: string) =>
    unfinished(
      "missing-index",
      folder.name,
      `it has ${what} but not their index, which is written last`,
    );
  if (chosen === undefined) {
    if (shards.length === 0) return undefined;
    throw noIndex("shards");
  }

  const unlisted = new Set(shards);
  const markListed = ({ weight_map: map }: Record<string, unknown>) => {
    for (const file of isObject(map) ? Object.values(map) : []) unlisted.delete(String(file));
  };
  const read = (file: string) => {
    const source = listedFile(folder, file);
    if (!INDEX.test(file)) return readFile(source);
    const index = readJsonObject(source);
    markListed(index);
    return readShards(folder, file, index);
  };
  const weights = read(chosen);
  for (const file of others) if (INDEX.test(file)) markListed(optionalJson(folder.file(file)));
  const index = shards.length > 0 && folder.file(`${chosen}.index.json`);
  if (index) addDefects(weights, shadowedShards(listedFile(folder, chosen), index, weights.size));
  weights.copies = others.map((name) => ({ name, open: () => read(name) }));
  for (const name of [...unlisted].slice(0, 1)) {
    weights.copies.push({
      name,
      open() {
        throw noIndex("such shards");
      },
    });
  }
  if (others.length > 0)
    weights.metadata.set("read_from", `${chosen}, and not ${others.join(" or ")}`);
  return weights;
}
