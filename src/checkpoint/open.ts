import { Failure } from "../failure";
import { redactSettings } from "../protocol/redact";
import { addDefects, type Checkpoint } from "./checkpoint";
import { unfinished } from "./failures";
import { isObject, optionalJson, readJsonObject } from "./json";
import { partsIn, readBundle } from "./layouts/bundle";
import { latestTag, readDeepSpeed, readDeepSpeedTag } from "./layouts/deepspeed";
import { readDistributed } from "./layouts/distributed";
import {
  isDistributedSafetensors,
  readDistributedSafetensors,
} from "./layouts/distributed-safetensors";
import {
  bundledFiles,
  isDeepSpeedPart,
  isDistributedPart,
  isSave,
  SAVE_FOLDER,
} from "./layouts/file-names";
import { isOffloadFolder, isOffloadIndex, readOffload, readOffloadFolder } from "./layouts/offload";
import { componentsIn, isPipeline, readPipeline } from "./layouts/pipeline";
import { readShards } from "./layouts/sharded";
import { isJson, readFile } from "./open-file";
import { sortedByName, sortedNames } from "./order";
import type { ByteSource, Folder } from "./source";
import { isLightnings, missingFromLightning } from "./trainers/lightning";

type FolderReader = (folder: Folder) => Checkpoint;

/** Folders that are one checkpoint. The first that fits reads it. */
const LAYOUTS: [holds: (files: string[], folder: Folder) => boolean, read: FolderReader][] = [
  [(files) => files.some(isDistributedPart), readDistributed],
  [(files) => files.some(isDeepSpeedPart), readDeepSpeedTag],
  [isDistributedSafetensors, readDistributedSafetensors],
  [isPipeline, readPipeline],
  [(files, folder) => bundledFiles(files).length > 0 || isSave(folder), readBundle],
  [isOffloadFolder, readOffloadFolder],
];

/** Opens a file. An index, or a part of a distributed checkpoint, needs the folder that holds it. */
export function openCheckpoint(source: ByteSource, folder?: Folder): Checkpoint {
  return finished(readFileIn(source, folder), folder);
}

function readFileIn(source: ByteSource, folder?: Folder): Checkpoint {
  if (folder && isDistributedPart(source.name)) return readDistributed(folder);
  if (folder && isJson(source)) {
    const index = readJsonObject(source);
    if (Object.hasOwn(index, "weight_map")) return readShards(folder, source.name, index);
    if (isOffloadIndex(index)) return readOffload(folder, index);
  }
  return readFile(source);
}

export function openFolder(folder: Folder): Checkpoint {
  const read = readerFor(folder);
  if (read) return finished(read(folder), folder);
  const tag = latestTag(folder);
  if (tag) return finished({ ...readDeepSpeed(folder.folder(tag)), name: `${folder.name}/${tag}` });

  const inside = checkpointsIn(folder);
  const [only] = inside;
  if (only === ".") {
    throw unfinished("no-checkpoint", folder.name, "it is named like a save, but has no weights");
  }
  if (only === undefined) {
    throw new Failure(
      "no-checkpoint",
      `${folder.path} holds no checkpoint. Choose a file of weights, or the folder that a trainer saved.`,
    );
  }
  if (inside.length > 1) {
    throw new Failure(
      "several-checkpoints",
      `${folder.path} holds ${inside.length} checkpoints, from ${only} to ${inside.at(-1)}. Choose one. \`ulpscope audit\` takes them all.`,
    );
  }
  const source = folder.file(only);
  return source ? openCheckpoint(source, folder) : openFolder(folder.folder(only));
}

/** Undefined for a folder that is not itself a checkpoint. */
function readerFor(folder: Folder): FolderReader | undefined {
  const files = folder.files();
  return LAYOUTS.find(([holds]) => holds(files, folder))?.[1];
}

const CHECKPOINT_FILE =
  /\.(safetensors|pt|pth|ckpt|(pt|pth)\.tar)$|(model|checkpoint|ckpt).*\.bin$/;
const MAX_SEARCH_DEPTH = 4;
const NOT_SEARCHED = /^(\.|node_modules$|site-packages$|__pycache__$)/;

/** The checkpoints in and under a folder, as relative paths. "." is the folder itself. */
export function checkpointsIn(folder: Folder, depth = MAX_SEARCH_DEPTH): string[] {
  const read = readerFor(folder);
  if (read && read !== readBundle && read !== readPipeline) return ["."];
  // A Trainer's output folder holds the final model, and its checkpoints beside it.
  const parts = new Set(read === readPipeline ? componentsIn(folder) : read ? partsIn(folder) : []);
  const bundled = new Set(bundledFiles(folder.files()));
  const files = (read && isSave(folder) ? [] : folder.files()).filter(
    (file) => CHECKPOINT_FILE.test(file) && !bundled.has(file),
  );
  const below = (depth > 0 ? folder.folders() : [])
    .filter((name) => !NOT_SEARCHED.test(name) && !parts.has(name))
    .flatMap((name) =>
      checkpointsIn(folder.folder(name), depth - 1).map((it) =>
        it === "." ? name : `${name}/${it}`,
      ),
    );
  const found = sortedNames([...files, ...below]);
  // A trainer that resumes from its newest folder fails on one that was cut short before any weights.
  const isBegun = found.length === 0 && SAVE_FOLDER.test(folder.name);
  return read || isBegun ? [...found, "."] : found;
}

function finished(checkpoint: Checkpoint, folder?: Folder): Checkpoint {
  const { metadata } = checkpoint;
  const isLightning = isLightnings(checkpoint);
  if (isLightning && !checkpoint.defects?.length)
    addDefects(checkpoint, missingFromLightning(checkpoint));
  const hasScales = checkpoint.tensors.some(({ name }) => name.includes("scale"));
  const quantization = hasScales && optionalJson(folder?.file("config.json")).quantization_config;
  return {
    ...checkpoint,
    format: isLightning ? `Lightning, ${checkpoint.format}` : checkpoint.format,
    metadata: redactSettings(metadata),
    tensors: sortedByName(checkpoint.tensors, ({ name }) => name),
    quantization: isObject(quantization) ? quantization : undefined,
  };
}
