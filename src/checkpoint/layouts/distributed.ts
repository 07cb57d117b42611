// torch.distributed.checkpoint: a pickled `.metadata`, and `.distcp` files that each hold many
// torch.save archives end to end, one for each chunk of a tensor. With SerializationFormat.SAFETENSORS
// a file's chunks are one safetensors file at its end instead.
import { Failure } from "../../failure";
import { byteLength, elementCount, type Tensor } from "../../numeric/tensor";
import { unfinishedSave } from "../audit/gaps";
import {
  addDefects,
  type Checkpoint,
  emptyCheckpoint,
  include,
  type Shard,
  type StoredTensor,
} from "../checkpoint";
import { unpaired } from "../dtype-names";
import { damaged, truncated, unfinished } from "../failures";
import { isSize } from "../limits";
import { readArchive, readFile } from "../open-file";
import { type ByteSource, type Folder, indexedFile, listedFile, slice } from "../source";
import { contentsOf } from "../torch/contents";
import { dig, entriesOf, Instance, itemsOf, type Pickled } from "../torch/pickled";
import { dtypeOf, shapeOf, tensorOf } from "../torch/tensors";
import { LIGHTNING_REST, missingLightningRest } from "../trainers/lightning";
import { earlierFile } from "../trainers/siblings";
import { assembled, type Chunk } from "../views/joined";
import { DISTRIBUTED_METADATA, isDistributedPart } from "./file-names";

interface Item {
  /** Undefined for an item that is no tensor. */
  tensor?: Omit<Tensor, "readInto">;
  /** By their offsets, so that a chunk that several ranks hold counts once. */
  chunks: Map<string, { start: number[]; size: number[] }>;
  stored: Map<string, Range>;
}

interface Range {
  file: ByteSource;
  offset: number;
  length: number;
}

/** The tensors of the safetensors that a file ends with, by name. They are read when first asked for. */
type Tails = Map<ByteSource, () => Map<string, StoredTensor>>;

const bytesAt = ({ file, offset, length }: Range) => slice(file, offset, length);

export function readDistributed(folder: Folder): Checkpoint {
  const files = folder.files();
  const names = files.includes(".metadata")
    ? [".metadata"]
    : files.filter((it) => DISTRIBUTED_METADATA.test(it));
  if (names.length === 0) {
    const defect =
      "it has .distcp files but not the hidden .metadata, which is written last and which a copy with * leaves behind";
    throw unfinished("missing-metadata", folder.name, defect);
  }
  const unlisted = files.find((file) => {
    const rank = /^(__\d+)_\d+\.distcp$/.exec(file)?.[1];
    return rank && !names.includes(".metadata") && !names.includes(`${rank}.metadata`);
  });
  if (unlisted) {
    const defect = `the rank that wrote ${unlisted} has not written its metadata`;
    throw unfinished("missing-metadata", folder.name, defect);
  }
  const items = new Map<string, Item>();
  const tails: Tails = new Map();
  for (const name of names) collect(folder, readArchive(listedFile(folder, name)).root, items);

  const whole = emptyCheckpoint(folder.name, "torch.distributed.checkpoint");
  const held = new Map<ByteSource, Shard["parts"]>();
  for (const [name, item] of items) {
    if (!item.tensor) {
      for (const range of item.stored.values())
        include(whole, contentsOf(readArchive(bytesAt(range))), name);
      continue;
    }
    const tensor = unpaired(joined(folder, item.tensor, item, tails));
    whole.tensors.push(tensor);
    for (const [key, { file }] of item.stored) {
      const part = { tensor, values: elementCount(item.chunks.get(key)?.size ?? [0]) };
      if (!held.get(file)?.push(part)) held.set(file, [part]);
    }
  }
  whole.shards = [...held].map(([file, parts]) => {
    return { file, parts, earlier: () => earlierFile(folder, file.name) };
  });
  whole.chunkFiles = [...tails].map(([file, tail]) => [file, () => [...tail().values()]]);
  whole.size = files
    .filter(isDistributedPart)
    .reduce((sum, it) => sum + listedFile(folder, it).size, 0);
  if (files.includes(LIGHTNING_REST)) include(whole, readFile(listedFile(folder, LIGHTNING_REST)));
  else addDefects(whole, missingLightningRest(whole));
  // A save over an older one keeps the old metadata until the new takes its place.
  const isReplacing = files.includes(".metadata.tmp");
  return isReplacing ? addDefects(whole, [unfinishedSave("torch", "The new .metadata")]) : whole;
}

const invalid = ({ name }: Folder, defect: string) => damaged("invalid-metadata", name, defect);

function collect(folder: Folder, metadata: Pickled, items: Map<string, Item>): void {
  const records = entriesOf(dig(metadata, "state_dict_metadata"));
  const places = entriesOf(dig(metadata, "storage_data"));
  if (!records || !places) throw invalid(folder, "its .metadata describes no tensors");

  for (const [name, record] of records) {
    if (typeof name !== "string") throw invalid(folder, "its .metadata has a nameless entry");
    const item: Item = items.get(name) ?? { chunks: new Map(), stored: new Map() };
    items.set(name, item);
    const properties = dig(record, "properties");
    if (!(properties instanceof Instance)) continue;
    const dtype = dtypeOf(folder, itemsOf(properties.state)?.[0] ?? dig(properties, "dtype"));
    item.tensor = { name, dtype, shape: shapeOf(folder, dig(record, "size")) };
    for (const chunk of itemsOf(dig(record, "chunks")) ?? []) {
      const start = shapeOf(folder, dig(chunk, "offsets"));
      const size = shapeOf(folder, dig(chunk, "sizes"));
      if (elementCount(size) > 0) item.chunks.set(start.join(), { start, size });
    }
  }

  for (const [index, place] of places) {
    const name = dig(index, "fqn");
    const item = typeof name === "string" ? items.get(name) : undefined;
    const offsets = itemsOf(dig(index, "offset")) ? shapeOf(folder, dig(index, "offset")) : [];
    item?.stored.set(offsets.join(), storedRange(folder, place));
  }
}

function storedRange(folder: Folder, place: Pickled): Range {
  const [file, offset, length] = ["relative_path", "offset", "length"].map((it) => dig(place, it));
  if (typeof file !== "string" || !isSize(offset) || !isSize(length)) {
    throw invalid(folder, "its .metadata does not say where a chunk is");
  }
  if (itemsOf(dig(place, "transform_descriptors"))?.length) {
    throw new Failure(
      "unsupported",
      `${folder.name} was saved through a stream extension, such as zstd, and so cannot be read by range. Save it without one.`,
    );
  }
  const source = indexedFile(folder, ".metadata", file);
  if (!source) throw unfinished("missing-shard", folder.name, `its shard ${file} is missing`);
  const end = offset + length;
  if (end > source.size) throw truncated(source, `at least ${end.toLocaleString("en-US")}`);
  return { file: source, offset, length };
}

function archivedAt(range: Range): Tensor | undefined {
  const archive = readArchive(bytesAt(range));
  return tensorOf(archive, archive.root);
}

function tailFrom({ file, offset }: Range, tails: Tails) {
  let byName: Map<string, StoredTensor> | undefined;
  const read = () => {
    byName ??= new Map(
      readFile(slice(file, offset, file.size - offset)).tensors.map((it) => [it.name, it]),
    );
    return byName;
  };
  if (!tails.has(file)) tails.set(file, read);
  return tails.get(file);
}

function joined(
  folder: Folder,
  tensor: Omit<Tensor, "readInto">,
  item: Item,
  tails: Tails,
): Tensor {
  const { name, dtype, shape } = tensor;
  const chunks = [...item.chunks].map(([key, { start, size }]): Chunk => {
    const range = item.stored.get(key);
    const fits =
      start.length === shape.length &&
      size.length === shape.length &&
      size.every((length, axis) => (start[axis] as number) + length <= (shape[axis] as number));
    if (!range || !fits) throw invalid(folder, `its .metadata misplaces a chunk of "${name}"`);
    const bytes = byteLength({ dtype, shape: size });
    // A range with no room for an archive's headers gives the start of the file's safetensors.
    const tail = range.length === bytes && tailFrom(range, tails);
    // Opened at the first read, so that listing touches no .distcp file's contents.
    let opened: Tensor | undefined;
    const open = () => {
      opened = tail ? tail().get(name) : archivedAt(range);
      const sameDtype = opened?.dtype === unpaired({ ...tensor, readInto() {} }).dtype;
      if (opened && sameDtype && byteLength(opened) === bytes) return opened;
      opened = undefined;
      throw invalid(
        folder,
        `a chunk of "${name}" is not what .metadata says, so the two may come from different saves`,
      );
    };
    return {
      start,
      size,
      readInto: (target, offset) => (opened ?? open()).readInto(target, offset),
    };
  });
  if (chunks.reduce((sum, { size }) => sum + elementCount(size), 0) !== elementCount(shape)) {
    throw unfinished("missing-shard", folder.name, `the chunks of "${name}" do not add up to it`);
  }
  return { ...tensor, readInto: assembled(shape, dtype.bits / 8, chunks) };
}
