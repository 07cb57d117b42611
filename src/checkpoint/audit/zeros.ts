// Values that were never written. A file that is given its full size first, as safetensors and
// parallel downloads do, still loads if its writer dies, and has zeros for the rest.
import type { Kernels } from "../../numeric/kernels";
import { statistics as measure } from "../../numeric/statistics";
import { byteLength, readElements, rowLength } from "../../numeric/tensor";
import { formatBytes } from "../../protocol/bytes";
import type { StoredTensor } from "../checkpoint";
import { IN_MEMORY_FORMAT } from "../remote";
import { roleOf } from "../roles";
import type { ByteSource } from "../source";
import { type AuditFinding, finding, naming } from "./finding";
import { holeIn, MAX_ZERO_SHARE, MIN_RUN } from "./holes";
import type { Measured, Rule } from "./subject";

const FIX = "Copy or download it again, or resume from an earlier checkpoint.";
/** A vocabulary is padded to a round size with up to this share of rows, which may be zeros. */
const MAX_PADDING = 1 / 32;
const EMBEDDING = /embed|wte|lm_head|shared|(^|\.)(output|head)\./;
const STARTS_AT_ZERO = /lora[._](B|up|embedding_A)/;
const MAX_COMPARED = 1024;
const CHUNK_BYTES = 2 ** 16;

const byPlace = (a: StoredTensor, b: StoredTensor) => (a.begin ?? 0) - (b.begin ?? 0);
const isZero = ({ statistics: { zeros, count } }: Measured) => zeros === count;
const isLearned = ({ role, dtype, name }: Measured) =>
  ["weight", "master", "scale"].includes(role) &&
  (dtype.kind === "float" || /(weight(_packed)?|qdata|_blocks)$/.test(name));

export const unwrittenValues: Rule = ({ kernels, tensors, checkpoint, step }) => {
  if (checkpoint.format === IN_MEMORY_FORMAT) return [];
  const weights = tensors.filter((it) => isLearned(it) && it.statistics.count > 0);
  if (weights.some((it) => it.statistics.count >= MIN_RUN) && weights.every(isZero)) {
    const message = `Every weight is zero, in ${naming(weights)}, as when the values were never written.`;
    return [finding({ kind: "zero-tail", severity: "error", message, fix: FIX }, weights)];
  }
  const files = new Map<ByteSource, Measured[]>();
  for (const tensor of tensors) {
    if (!tensor.file || tensor.statistics.count === 0) continue;
    if (!files.get(tensor.file)?.push(tensor)) files.set(tensor.file, [tensor]);
  }
  for (const [file, chunks] of checkpoint.chunkFiles ?? []) {
    files.set(file, measureTail(kernels, chunks()));
  }
  return [...files].flatMap(([file, own]) => {
    const tail = judgeTail(file, own.sort(byPlace), weights, step);
    const hole = tail?.severity === "error" ? undefined : firstHole(own);
    return [tail ?? [], hole ?? []].flat();
  });
};

function firstHole(tensors: Measured[]): AuditFinding | undefined {
  for (const tensor of tensors) {
    const isJudged = tensor.file && isLearned(tensor);
    const hole = isJudged && tensor.dtype.kind === "float" && holeIn(tensor);
    if (hole) return hole;
  }
  return undefined;
}

/** The last chunk of a file that is not all zeros, and those after it. */
function measureTail(kernels: Kernels, chunks: StoredTensor[]): Measured[] {
  const tail: Measured[] = [];
  for (const chunk of chunks.toSorted(byPlace).reverse()) {
    const measured = {
      ...chunk,
      role: roleOf(chunk),
      statistics: measure(kernels, chunk, () => {}),
    };
    tail.push(measured);
    if (!isZero(measured)) break;
  }
  return tail;
}

function judgeTail(
  file: ByteSource,
  inOrder: Measured[],
  weights: Measured[],
  step?: number,
): AuditFinding | undefined {
  const place = inOrder.findLastIndex((it) => !isZero(it));
  const [last, zeroed] = [inOrder[place], inOrder.slice(place + 1)];
  const run = last ? zerosAtEnd(last) : 0;
  const isUsual = usualZeros(weights, new Set(zeroed.map(({ name }) => name)));
  const emptied = step === 0 ? [] : zeroed.filter((it) => isLearned(it) && !isUsual(it));
  const isMidRow = last !== undefined && last.shape.length > 1 && run % rowLength(last) !== 0;
  const isCut = last !== undefined && isCutOff(last, run, isMidRow);
  const cut = isCut ? [last] : [];
  if (cut.length + emptied.length === 0) return undefined;

  const bytes = zeroed.reduce(
    (sum, it) => sum + byteLength(it),
    (run * (last?.dtype.bits ?? 0)) / 8,
  );
  const about = [...cut, ...emptied];
  const start = `${file.name} ends in ${formatBytes(bytes)} of zeros, in ${naming(about)}`;
  const isPadding =
    isCut &&
    !isMidRow &&
    about.length === 1 &&
    EMBEDDING.test(last.name) &&
    run <= MAX_PADDING * last.statistics.count;
  if (isPadding) {
    const message = `${start}. These are a few whole rows, as in a padded vocabulary.`;
    const fix = `If the vocabulary is not padded: ${FIX}`;
    return finding({ kind: "zero-rows", severity: "info", message, fix }, about);
  }
  // Layers that start at zero, and rows that were pruned, begin where a row does.
  const isCertain = (isCut && (isMidRow || emptied.length > 0)) || last === undefined;
  return finding(
    {
      kind: "zero-tail",
      severity: isCertain ? "error" : "warning",
      message: `${start}, as when a save or a copy stopped after the file was given its size. It loads without complaint.`,
      fix: isCertain ? FIX : `Unless those weights are meant to be zero: ${FIX}`,
    },
    about,
  );
}

/** Whether the `run` of zeros at a tensor's end is unlike the rest of it. */
function isCutOff(tensor: Measured, run: number, isMidRow: boolean): boolean {
  const { count, zeros } = tensor.statistics;
  // The moments of rows that never got a gradient are zero.
  const isJudged = isLearned(tensor) || (isMidRow && tensor.role === "optimizer");
  if (!isJudged || run < MIN_RUN || zeros - run >= MAX_ZERO_SHARE * (count - run)) return false;
  // A block of zeros in the corner of a matrix is in the row above too.
  const [columns, above] = [run % rowLength(tensor), count - run - rowLength(tensor)];
  if (!isMidRow || above < 0 || columns < MIN_RUN) return true;
  return readElements(tensor, above, Math.min(columns, MAX_COMPARED)).some(
    (it) => Number(it) !== 0,
  );
}

/** Biases start at zero, and so does a layer whose like elsewhere in the model is zero too. */
function usualZeros(weights: Measured[], tail: Set<string>): (tensor: Measured) => boolean {
  if (tail.size === 0) return () => true;
  const kindOf = ({ name }: Measured) =>
    name
      .replace(/\d+/g, "")
      .replace(/\w*norm\b/i, "norm")
      .split(".")
      .slice(-2)
      .join(".");
  const others = weights.filter((it) => !tail.has(it.name));
  const zeroKinds = new Set(others.filter(isZero).map(kindOf));
  const filledKinds = new Set(others.filter((it) => !isZero(it)).map(kindOf));
  return (tensor) =>
    tensor.statistics.count < MIN_RUN ||
    tensor.name.endsWith("bias") ||
    zeroKinds.has(kindOf(tensor)) ||
    (STARTS_AT_ZERO.test(tensor.name) && !filledKinds.has(kindOf(tensor)));
}

/** How many of its last values have no bit set. */
function zerosAtEnd(tensor: Measured): number {
  if (tensor.statistics.zeros < MIN_RUN) return 0;
  const size = byteLength(tensor);
  for (let end = size; end > 0; end -= CHUNK_BYTES) {
    const chunk = new Uint8Array(Math.min(CHUNK_BYTES, end));
    tensor.readInto(chunk, end - chunk.length);
    const at = chunk.findLastIndex((byte) => byte !== 0);
    if (at >= 0) return Math.floor((8 * (size - end + chunk.length - at - 1)) / tensor.dtype.bits);
  }
  return tensor.statistics.count;
}
