import { DTYPES } from "../../numeric/dtypes";
import { finding, naming } from "./finding";
import type { Measured, Rule } from "./subject";

const CHUNK = 16_384;
/** By chance, this many different values would all end in 16 zero bits once in 2^128. */
const MIN_DISTINCT = 8;

export const lostPrecision: Rule = ({ tensors, step }) => {
  const hasOptimizer = tensors.some(({ role }) => role === "optimizer");
  const isTrained = step === undefined ? hasOptimizer : step > 0;
  return (["weight", "master", "optimizer"] as const).flatMap((role) => {
    const judged = tensors
      .filter((it) => it.role === role && it.dtype === DTYPES.float32)
      .map((tensor) => ({ tensor, precision: precisionOf(tensor) }));
    const narrow = judged.filter((it) => it.precision === "bf16").map((it) => it.tensor);
    if (narrow.length === 0) return [];
    // Beside full-precision ones, they are most likely frozen layers of a bf16 base model.
    const isAll = !judged.some((it) => it.precision === "fp32");
    const what = { weight: "weights", master: "master weights", optimizer: "optimizer moments" }[
      role
    ];
    const isLoss = isTrained && isAll;
    return finding(
      {
        kind: "bf16-in-fp32",
        severity: isLoss ? "warning" : "info",
        message: `${isAll ? "The" : "Some"} fp32 ${what} hold only bf16 precision: ${naming(narrow)}. ${isLoss ? "They were rounded on the way here, which erased every update under half a bf16 step." : "That is expected of weights that were loaded from bf16 and not trained since."}`,
        fix: isLoss
          ? "Save the fp32 values themselves, with no cast to bf16 before the save."
          : "If they were trained in fp32, look for a cast to bf16 before the save. Otherwise bf16 stores them in half the space.",
      },
      narrow,
    );
  });
};

/** Undefined for values such as 0, 1 and 2.5, which are short in any dtype. */
function precisionOf({ statistics: { count }, readInto }: Measured): "fp32" | "bf16" | undefined {
  const words = new Uint32Array(Math.min(CHUNK, count));
  const floats = new Float32Array(words.buffer);
  const telling = new Set<number>();
  for (let start = 0; start < count; start += CHUNK) {
    const length = Math.min(CHUNK, count - start);
    readInto(new Uint8Array(words.buffer, 0, 4 * length), 4 * start);
    for (let i = 0; i < length; i++) {
      const word = words[i] as number;
      if (word & 0xffff) return "fp32";
      // Rounded values use bf16's last bits. Tables of sixteenths or of whole numbers do not count.
      const isTelling =
        telling.size < MIN_DISTINCT &&
        word & 0x30000 &&
        !Number.isInteger((floats[i] as number) * 16);
      if (isTelling) telling.add(word);
    }
  }
  return telling.size >= MIN_DISTINCT ? "bf16" : undefined;
}
