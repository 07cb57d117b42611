// DeepSpeed keeps fp32 masters and optimizer moments as nameless flat vectors, cut across ranks.
// The names and shapes are in the model's file.
import { byteLength, elementCount, type Tensor } from "../../numeric/tensor";
import { addDefects, type Checkpoint, dotted, emptyCheckpoint, include } from "../checkpoint";
import { damaged, unfinished } from "../failures";
import { isSize } from "../limits";
import { readArchive, readFile } from "../open-file";
import { sortedNames } from "../order";
import { type Folder, listedFile, readBytes } from "../source";
import type { Archive } from "../torch/archive";
import { contentsOf } from "../torch/contents";
import { dig, entriesOf, itemsOf, type Pickled } from "../torch/pickled";
import { shapeOf, tensorOf } from "../torch/tensors";
import { missingFromDeepSpeed, missingLatest, ofOtherSteps } from "../trainers/deepspeed";
import { concatenated, partOf } from "../views/joined";
import { isDeepSpeedPart } from "./file-names";

const MODEL = /^(?:zero_pp_rank_\d+_)?(mp_rank_\d+)_model_states\.pt$/;
const ZERO = /zero_pp_rank_\d+_(mp_rank_\d+)_optim_states\.pt$/;
const MAX_TAG_BYTES = 1024;

function readLatest(folder: Folder): string | undefined {
  const latest = folder.file("latest");
  if (!latest || latest.size > MAX_TAG_BYTES) return undefined;
  return new TextDecoder().decode(readBytes(latest, 0, latest.size)).trim();
}

/** The folder that the file `latest` names, if there is such a file. */
export function latestTag(folder: Folder): string | undefined {
  const tag = readLatest(folder) ?? "";
  const isTag = folder.folders().includes(tag) && folder.folder(tag).files().some(isDeepSpeedPart);
  return isTag ? tag : undefined;
}

/** A tag's folder that is opened by itself, and not as a part of another trainer's save. */
export function readDeepSpeedTag(folder: Folder): Checkpoint {
  const whole = readDeepSpeed(folder);
  if (whole.defects?.some(({ severity }) => severity === "error")) return whole;
  return addDefects(whole, missingLatest(whole, folder.name, readLatest(folder.folder(".."))));
}

export function readDeepSpeed(folder: Folder): Checkpoint {
  const files = sortedNames(folder.files().filter(isDeepSpeedPart));
  const whole = emptyCheckpoint(folder.name, "DeepSpeed");
  const rankOf = (pattern: RegExp, file: string) => pattern.exec(file)?.[1];
  const modelRanks = new Set(files.flatMap((file) => rankOf(MODEL, file) ?? []));
  const orphan = files.find((file) => ZERO.test(file) && !modelRanks.has(rankOf(ZERO, file) ?? ""));
  if (orphan)
    throw unfinished("missing-shard", folder.name, `no model_states.pt goes with ${orphan}`);

  const firsts: Archive[] = [];
  const archives: Archive[] = [];
  for (const rank of modelRanks) {
    const open = (pattern: RegExp) =>
      files
        .filter((it) => rankOf(pattern, it) === rank)
        .map((it) => readArchive(listedFile(folder, it)));
    const [models, zeros] = [open(MODEL), open(ZERO)];
    archives.push(...models, ...zeros);
    firsts.push(models[0] as Archive);
    // With tensor parallelism the same names come once for each rank.
    include(whole, readModelRank(folder, models, zeros), modelRanks.size > 1 ? rank : "");
  }
  // Pipeline stages and experts have files of their own.
  for (const file of files.filter((it) => !MODEL.test(it) && !ZERO.test(it))) {
    include(
      whole,
      readFile(listedFile(folder, file)),
      file.replace(/[-_]model_states\.pt$|\.pt$/, ""),
    );
  }
  return addDefects(whole, [...missingFromDeepSpeed(folder, firsts), ...ofOtherSteps(archives)]);
}

interface Parameter {
  name: string;
  shape: number[];
  /** Unused values after it in the flat vector. */
  padding: number;
}

/** What the model's file holds only so that the flat vectors can be cut. */
const LAYOUT_KEYS = /^(module|param_shapes|frozen_param_(shapes|fragments)|buffer_names)$/;

function readModelRank(folder: Folder, models: Archive[], zeros: Archive[]): Checkpoint {
  const model = models[0] as Archive;
  const state = (archive?: Archive, ...path: string[]) =>
    dig(archive?.root, "optimizer_state_dict", ...path);
  const stage = state(zeros[0], "zero_stage");
  const isStage3 = stage === 3 || model.name.startsWith("zero_pp_rank");
  const counts = state(zeros[0], "partition_count");
  const ranks = [counts]
    .flat()
    .filter(isSize)
    .reduce((most, count) => Math.max(most, count), 0);
  if (zeros.length !== ranks || (isStage3 && (ranks === 0 || models.length > ranks))) {
    const defect = `it has ${zeros.length} optim_states.pt files, and needs one from each of ${ranks || "its"} ranks`;
    throw unfinished("missing-shard", folder.name, defect);
  }

  if (isStage3 && models.length < ranks) {
    throw unfinished("missing-shard", folder.name, "a rank's model_states.pt is missing");
  }

  const paddings = itemsOf(state(zeros[0], "param_alignment_paddings"));
  const groups = (itemsOf(dig(model.root, "param_shapes")) ?? []).map((group, index) =>
    parametersOf(model, group, itemsOf(paddings?.[index])),
  );
  const rest = [...(entriesOf(model.root) ?? [])].filter(([key]) => !LAYOUT_KEYS.test(String(key)));
  const whole = contentsOf(model, new Map(rest));
  whole.size = [...models, ...zeros].reduce((sum, { size }) => sum + size, 0);
  const { tensors: weights, unlisted = [] } = moduleOf(model);
  whole.unlisted = [...(whole.unlisted ?? []), ...unlisted];
  // Each rank has buffers of its own.
  for (const other of models.slice(1)) includeUnlisted(whole, moduleOf(other), other);
  // Under stage 3 a partitioned parameter leaves an empty placeholder.
  whole.tensors = whole.tensors.concat(
    weights.filter(({ shape }) => !isStage3 || elementCount(shape) > 0),
  );
  if (isStage3)
    whole.tensors = whole.tensors.concat(frozenParameters(folder, models, whole.tensors));
  if (zeros.length === 0) return whole;

  const cutVectors = new Set<Pickled>();
  /** `vectorsOf` gives a rank's flat vectors, one for each group. */
  const addNamed = (
    name: (parameter: string) => string,
    vectorsOf: (zero: Archive) => (Pickled | undefined)[],
  ) => {
    const flat = zeros.map((zero) => vectorsOf(zero).flatMap((it) => tensorOf(zero, it) ?? []));
    for (const vector of zeros.flatMap(vectorsOf)) cutVectors.add(vector ?? null);
    const cut = isStage3
      ? cutEachParameter(folder, groups.flat(), flat)
      : groups.flatMap((group, index) =>
          cutGroup(
            folder,
            group,
            flat.flatMap((it) => it[index] ?? []),
          ),
        );
    for (const tensor of cut) whole.tensors.push({ ...tensor, name: name(tensor.name) });
  };
  const masters = isStage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
  addNamed(
    (name) => dotted("master", name),
    (zero) => itemsOf(state(zero, masters)) ?? [],
  );

  const inner = (zero?: Archive) => {
    const base = state(zero, isStage3 ? "optimizer_state_dict" : "base_optimizer_state");
    return itemsOf(base) ?? [...(entriesOf(dig(base, "state"))?.values() ?? [])];
  };
  for (const [key, value] of entriesOf(inner(zeros[0])[0]) ?? []) {
    const isFlat = (group: Pickled) =>
      tensorOf(zeros[0] as Archive, dig(group, key))?.shape.length === 1;
    const isForEachGroup = inner(zeros[0]).length === itemsOf(state(zeros[0], masters))?.length;
    if (
      typeof key === "string" &&
      value &&
      isForEachGroup &&
      inner(zeros[0]).every(isFlat) &&
      key !== "step"
    ) {
      addNamed(
        (name) => `optimizer.state.${name}.${key}`,
        (zero) => inner(zero).map((it) => dig(it, key)),
      );
    }
  }
  const rests = zeros.map((zero) => contentsOf(zero, state(zero) ?? null, cutVectors));
  rests.forEach((part, rank) => {
    includeUnlisted(whole, part, zeros[rank] as Archive, "optimizer");
  });
  for (const [key, value] of rests[0]?.metadata ?? []) {
    if (!/^param_(slice|alignment)/.test(key)) whole.metadata.set(dotted("optimizer", key), value);
  }
  return whole;
}

const moduleOf = (model: Archive) => contentsOf(model, dig(model.root, "module") ?? new Map());

/** What one rank's file holds beside the tensors that are listed by name. */
function includeUnlisted(whole: Checkpoint, part: Checkpoint, file: Archive, prefix = ""): void {
  const rank = /rank_\d+/.exec(file.name)?.[0] ?? "";
  const unlisted = [...part.tensors, ...(part.unlisted ?? [])];
  include(whole, { ...emptyCheckpoint("", ""), unlisted }, dotted(prefix, rank));
}

function parametersOf(
  model: Archive,
  shapes: Pickled | undefined,
  paddings?: Pickled[],
): Parameter[] {
  return [...(entriesOf(shapes) ?? [])].map(([name, size], index) => {
    const padding = paddings?.[index];
    return {
      name: String(name),
      shape: shapeOf(model, size),
      padding: isSize(padding) ? padding : 0,
    };
  });
}

const asRun = (tensor: Tensor) => ({ bytes: byteLength(tensor), readInto: tensor.readInto });

function tooShort({ name }: Folder, parameter: string) {
  const defect = `its flat vectors end before "${parameter}" does, so its files may come from different saves`;
  return damaged("size-mismatch", name, defect);
}

/** Stages 1 and 2: a group's parameters lie end to end, and that vector is cut across ranks. */
function cutGroup(folder: Folder, parameters: Parameter[], partitions: Tensor[]): Tensor[] {
  const flat = concatenated(partitions.map(asRun));
  const dtype = partitions[0]?.dtype;
  let start = 0;
  return parameters.map(({ name, shape, padding }) => {
    if (!dtype || start + byteLength({ dtype, shape }) > flat.bytes) throw tooShort(folder, name);
    const { readInto, bytes } = partOf(flat, start, byteLength({ dtype, shape }));
    start += bytes + (padding * dtype.bits) / 8;
    return { name, dtype, shape, readInto };
  });
}

/** Stage 3: every rank holds an equal, padded share of each parameter. */
function cutEachParameter(folder: Folder, parameters: Parameter[], ranks: Tensor[][]): Tensor[] {
  const flats = ranks.map((vectors) => concatenated(vectors.map(asRun)));
  const dtype = ranks[0]?.[0]?.dtype;
  let start = 0;
  return parameters.map(({ name, shape }) => {
    const share = (Math.ceil(elementCount(shape) / ranks.length) * (dtype?.bits ?? 0)) / 8;
    if (!dtype || flats.some(({ bytes }) => start + share > bytes)) throw tooShort(folder, name);
    const { readInto } = concatenated(flats.map((flat) => partOf(flat, start, share)));
    start += share;
    return { name, dtype, shape, readInto };
  });
}

/** They have no master. Under stage 3 each rank's model file holds a share of them. */
function frozenParameters(folder: Folder, models: Archive[], known: Tensor[]): Tensor[] {
  const model = models[0] as Archive;
  const names = new Set(known.map(({ name }) => name));
  const frozen = parametersOf(model, dig(model.root, "frozen_param_shapes")).filter(
    (it) => !names.has(it.name),
  );
  return frozen.flatMap((parameter) => {
    const shares = models.map((it) =>
      [tensorOf(it, dig(it.root, "frozen_param_fragments", parameter.name)) ?? []].flat(),
    );
    return cutEachParameter(folder, [parameter], shares);
  });
}
