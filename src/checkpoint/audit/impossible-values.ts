// Finite values that no sound run saves.
import { byteLength } from "../../numeric/tensor";
import { chunksOf } from "../../numeric/values";
import { counted, formatNumber } from "../../protocol/format";
import { IN_MEMORY_FORMAT } from "../remote";
import { finding, naming } from "./finding";
import { isModelWeight, type Measured, type Rule, type Subject } from "./subject";

const EARLIER = "Resume from an earlier checkpoint.";
const OR_EARLIER = "or resume from an earlier checkpoint.";
/** What Adam and its kin, RMSprop, Adadelta, Adagrad and Adafactor take the square root of. */
const SQUARES =
  /(^|\.)((max_)?exp_avg_sq(_row|_col)?|square_avg|acc_delta|sum|(row|col)_var|variance)$/;
const VARIANCE = /(^|[._])running_var$/;
/** A norm adds this before the root, so that rounding just below zero does no harm. */
const NORM_EPSILON = 1e-5;
/** Its square overflows fp32 and bf16. */
const HUGE = 2 ** 64;
/** The least that a disk loses. */
const SECTOR_BYTES = 512;
const BLOCK_BYTES = 2 ** 20;
/** The sign bits in a little-endian word of 32 bits. In float64 only every other word has one. */
const SIGNS = new Map([
  [16, [0x80008000, 0x80008000]],
  [32, [0x80000000, 0x80000000]],
  [64, [0, 0x80000000]],
]);

const isWideFloat = ({ dtype }: Measured) => dtype.kind === "float" && SIGNS.has(dtype.bits);
const isHuge = ({ statistics }: Measured) => (statistics.absmax ?? 0) >= HUGE;

export const negativeSquares: Rule = (subject) => {
  // A trainer's memory would have to be copied out a second time.
  if (subject.checkpoint.format === IN_MEMORY_FORMAT) return [];
  const floats = subject.tensors.filter(isWideFloat);
  const block = new Int32Array(BLOCK_BYTES / 4);
  const groups = [
    {
      candidates: floats.filter((it) => it.role === "optimizer" && SQUARES.test(it.name)),
      floor: 0,
      what: "The optimizer's squared gradients hold",
      harm: "The next update takes their square root, and writes NaN into the weights",
      fix: `Start a fresh optimizer with a warm-up, ${OR_EARLIER}`,
    },
    {
      candidates: floats.filter(({ name }) => VARIANCE.test(name)),
      floor: -NORM_EPSILON,
      what: "The running variances hold",
      harm: "In eval mode the layer takes their square root, and gives NaN",
      fix: `Reset the running statistics, ${OR_EARLIER}`,
    },
  ];
  return groups.flatMap(({ candidates, floor, what, harm, fix }) => {
    let total = 0;
    const tensors = candidates.filter((tensor) => {
      const count = hasSignBit(tensor, block) ? countBelow(subject, tensor, floor) : 0;
      total += count;
      return count > 0;
    });
    if (total === 0) return [];
    const message = `${what} ${counted(total, "negative value")}, in ${naming(tensors)}. ${harm}.`;
    return finding({ kind: "negative-variance", severity: "error", message, fix }, tensors);
  });
};

/** Much faster than decoding the values, and a sound tensor needs no more. */
function hasSignBit(tensor: Measured, block: Int32Array): boolean {
  const [evenSigns = 0, oddSigns = 0] = SIGNS.get(tensor.dtype.bits) ?? [];
  const bytes = new Uint8Array(block.buffer);
  const size = byteLength(tensor);
  for (let start = 0; start < size; start += bytes.length) {
    const length = Math.min(bytes.length, size - start);
    tensor.readInto(bytes.subarray(0, length), start);
    bytes.fill(0, length, length + 8);
    let [even, odd] = [0, 0];
    for (let at = 0, words = (length + 3) >> 2; at < words; at += 2) {
      even |= block[at] as number;
      odd |= block[at + 1] as number;
    }
    if (even & evenSigns || odd & oddSigns) return true;
  }
  return false;
}

/** -Inf has a finding of its own. */
function countBelow({ kernels }: Subject, tensor: Measured, floor: number): number {
  let count = 0;
  for (const { values } of chunksOf(kernels, tensor)) {
    for (const value of values) if (value < floor && value > -Infinity) count++;
  }
  return count;
}

/** Biases and masks may hold a huge value in place of -Inf. */
export const hugeWeights: Rule = ({ tensors: all }) => {
  const tensors = all.filter(
    (it) => isHuge(it) && isModelWeight(it) && /(^|[._])(weight|kernel)$/.test(it.name),
  );
  if (tensors.length === 0) return [];
  const largest = tensors.reduce((most, it) => Math.max(most, it.statistics.absmax ?? 0), 0);
  const message = `The weights reach ${formatNumber(largest)}, in ${naming(tensors)}, and the square of that overflows fp32. The run has diverged, a bit has flipped, or they were never initialized.`;
  return [finding({ kind: "huge-weights", severity: "error", message, fix: EARLIER }, tensors)];
};

/** A checksum costs several times what the statistics do, so only signs of damage call for it. */
export const changedBytes: Rule = ({ tensors: listed, unlisted }) => {
  const mayHaveHole = ({ statistics, dtype }: Measured) =>
    statistics.zeros * dtype.bits >= 8 * SECTOR_BYTES;
  const tensors = [...listed, ...unlisted].filter(
    (it) => isWideFloat(it) && (mayHaveHole(it) || isHuge(it)) && it.isIntact?.() === false,
  );
  if (tensors.length === 0) return [];
  const message = `The bytes of ${naming(tensors)} do not match the checksum that torch.save wrote: part of the file was lost or changed. torch.load does not check this.`;
  const fix = `Copy the file again from where it was saved, ${OR_EARLIER}`;
  return [finding({ kind: "checksum-mismatch", severity: "error", message, fix }, tensors)];
};
