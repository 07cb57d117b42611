// Accelerate's disk offload: index.json, and a headerless `<name>.dat` for each tensor.
import { Failure } from "../../failure";
import { byteLength, elementCount } from "../../numeric/tensor";
import { counted, formatShape } from "../../protocol/format";
import { finding, naming } from "../audit/finding";
import { type Checkpoint, emptyCheckpoint, type StoredTensor, withoutValues } from "../checkpoint";
import { dtypeNamed } from "../dtype-names";
import { damaged } from "../failures";
import { isObject, optionalJson, readJsonObject, scalarsOf } from "../json";
import { isShape, isSize } from "../limits";
import { readFile } from "../open-file";
import { type Folder, indexedFile, listedFile, outsideFolder } from "../source";

export const OFFLOAD_FORMAT = "Accelerate offload";
const OFFLOAD_INDEX = "index.json";
export const OFFLOAD_AGAIN =
  "Delete the offload folder and load the model again, which writes it afresh.";

type Entry = Record<string, unknown>;

export function isOffloadIndex(index: Record<string, unknown>): boolean {
  return Object.values(index).some(
    (it) => isObject(it) && ("shape" in it || "safetensors_file" in it),
  );
}

export function isOffloadFolder(files: string[], folder: Folder): boolean {
  if (files.some((file) => /\.(weight|bias)\.dat$/.test(file))) return true;
  // Many things are called index.json.
  return (
    files.includes(OFFLOAD_INDEX) && isOffloadIndex(optionalJson(listedFile(folder, OFFLOAD_INDEX)))
  );
}

export function readOffloadFolder(folder: Folder): Checkpoint {
  const index = folder.file(OFFLOAD_INDEX);
  if (index) return readOffload(folder, readJsonObject(index));
  throw new Failure(
    "missing-index",
    `${folder.name} has .dat files but no index.json, which Accelerate writes last. If the model is still loading, wait. Otherwise: ${OFFLOAD_AGAIN}`,
  );
}

/** An entry that disagrees with its file becomes a defect, so that the others can still be seen. */
export function readOffload(folder: Folder, index: Record<string, unknown>): Checkpoint {
  const whole: Checkpoint = {
    ...emptyCheckpoint(folder.name, OFFLOAD_FORMAT),
    metadata: scalarsOf(index),
  };
  const problems = new Map<string, { name: string; detail: string }[]>();
  const report = (kind: string, name: string, detail: string) => {
    const known = problems.get(kind) ?? [];
    problems.set(kind, known);
    known.push({ name, detail });
  };
  const pointedAt = new Map<string, Map<string, StoredTensor> | undefined>();

  function fromDat(name: string, { dtype: dtypeName, shape }: Entry): StoredTensor {
    if (typeof dtypeName !== "string" || !isShape(shape) || !isSize(elementCount(shape))) {
      throw damaged("invalid-index", OFFLOAD_INDEX, `"${name}" has no valid dtype and shape`);
    }
    const tensor = { name, dtype: dtypeNamed(dtypeName, OFFLOAD_INDEX), shape };
    const source = indexedFile(folder, OFFLOAD_INDEX, `${name}.dat`);
    const needed = byteLength(tensor);
    if (!source) {
      report("offload-missing-file", name, `${name}.dat is missing`);
      return withoutValues(tensor, "its .dat file is missing");
    }
    whole.size += source.size;
    const sizes = `${dtypeName} ${formatShape(shape)} needs ${counted(needed, "byte")}, and ${name}.dat has ${source.size}`;
    if (source.size < needed) {
      report("offload-short-file", name, sizes);
      return withoutValues(tensor, "its .dat file is too short");
    }
    // NumPy cannot map an empty file, and so leaves a byte for an empty tensor.
    if (source.size > Math.max(needed, 1))
      report(
        "offload-size-mismatch",
        name,
        `${sizes}, which loads without complaint as wrong values`,
      );
    return { ...tensor, readInto: source.readInto };
  }

  function fromSafetensors(name: string, file: string, entry: Entry): StoredTensor[] {
    // Accelerate points at the model's own files, wherever they are. But Windows signs in to any
    // host that a path names.
    if (/^[\\/]([\\/]|\?\?)/.test(file)) throw outsideFolder(OFFLOAD_INDEX, file);
    if (!pointedAt.has(file)) {
      const source = folder.file(file);
      pointedAt.set(file, source && new Map(readFile(source).tensors.map((it) => [it.name, it])));
    }
    const stored = typeof entry.weight_name === "string" ? entry.weight_name : name;
    const tensor = pointedAt.get(file)?.get(stored);
    if (tensor) whole.size += byteLength(tensor);
    else
      report(
        "offload-missing-file",
        name,
        `${file} ${pointedAt.get(file) ? `does not hold "${stored}"` : "is missing"}`,
      );
    // Such an entry's dtype is a cast made on each read, and so may differ from the file's.
    return tensor ? [{ ...tensor, name, where: `in ${file}` }] : [];
  }

  for (const [name, entry] of Object.entries(index)) {
    if (whole.metadata.has(name)) continue;
    if (!isObject(entry))
      throw damaged("invalid-index", OFFLOAD_INDEX, `"${name}" describes no tensor`);
    const file = entry.safetensors_file;
    whole.tensors.push(
      ...(typeof file === "string" ? fromSafetensors(name, file, entry) : [fromDat(name, entry)]),
    );
  }

  whole.defects = [...problems].map(([kind, about]) => {
    const message = `The offload index disagrees with the files for ${naming(about)}: ${about[0]?.detail}.`;
    return finding({ kind, severity: "error", message, fix: OFFLOAD_AGAIN }, about);
  });
  const unlisted = folder
    .files()
    .filter((file) => file.endsWith(".dat") && !Object.hasOwn(index, file.slice(0, -4)))
    .map((file) => ({ name: file.slice(0, -4) }));
  if (unlisted.length > 0) {
    const message = `The offload folder has a .dat file for ${naming(unlisted)}, which the index does not list. Either the index is older than the files, or they are left from another model.`;
    whole.defects.push(
      finding(
        { kind: "offload-stale-file", severity: "warning", message, fix: OFFLOAD_AGAIN },
        unlisted,
      ),
    );
  }
  return whole;
}
