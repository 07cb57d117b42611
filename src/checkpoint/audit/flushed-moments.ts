import { pairedChunks } from "../../numeric/values";
import { counted, formatShare, shortDtype } from "../../protocol/format";
import type { Checkpoint } from "../checkpoint";
import { finding, naming } from "./finding";
import type { Rule } from "./subject";

/** Below this, a gradient's square is lost even in fp32, and the update is too small to matter. */
const SMALLEST_THAT_MATTERS = 1e-15;
const ERROR_SHARE = 0.01;

/**
 * Adam's second moment outlives its first, so it is zero beside a non-zero first moment only if it
 * was flushed. A row that never got a gradient has zeros in both.
 */
export const flushedMoments: Rule = ({ kernels, tensors, checkpoint }) => {
  if (forgetsFaster(checkpoint)) return [];
  const firsts = new Map(
    tensors.filter(({ name }) => name.endsWith("exp_avg")).map((it) => [`${it.name}_sq`, it]),
  );
  let [flushed, moving] = [0, 0];
  const affected = tensors.filter((second) => {
    const first = firsts.get(second.name);
    const { count, zeros } = second.statistics;
    if (first?.statistics.count !== count || second.dtype.kind !== "float") return false;
    moving += count - first.statistics.zeros;
    if (zeros === 0) return false;
    const before = flushed;
    for (const [means, squares] of pairedChunks(kernels, first, second)) {
      for (let i = 0; i < means.length; i++) {
        if (squares[i] === 0 && Math.abs(means[i] as number) > SMALLEST_THAT_MATTERS) flushed++;
      }
    }
    return flushed > before;
  });
  const dtype = affected[0]?.dtype;
  if (!dtype) return [];
  const cause =
    dtype.bits < 32
      ? `${shortDtype(dtype.name)} cannot hold such small squares`
      : "it has been through a narrower dtype";
  return [
    finding(
      {
        kind: "flushed-moments",
        severity: flushed / moving >= ERROR_SHARE ? "error" : "warning",
        message: `Adam's second moment is zero for ${counted(flushed, "weight")} whose first moment is not (${formatShare(flushed / moving)}), in ${naming(affected)}: ${cause}. Their next updates divide by almost nothing.`,
        fix: "Keep optimizer state in fp32 or bf16. To go on from here, start a fresh optimizer with a warm-up.",
      },
      affected,
    ),
  ];
};

/**
 * Once gradients stop, the second moment fades as beta2^t and the first's square as beta1^2t. If it
 * fades sooner, as with beta2 = 0, it reaches zero first in any dtype.
 */
function forgetsFaster({ metadata }: Checkpoint): boolean {
  return [...metadata].some(([key, value]) => {
    if (!/(^|\.)betas$/.test(key)) return false;
    const [beta1 = NaN, beta2 = NaN] = value
      .replace(/[[\]()]/g, "")
      .split(",")
      .map(Number);
    return beta2 < beta1 ** 2;
  });
}
