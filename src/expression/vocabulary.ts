// The words of the language, with what completion and `:help` say of each.
import { BFLOAT16, E2M1FN, E4M3FN, E5M2, FLOAT16, FORMATS } from "../numeric/formats";
import type { FormatLimits } from "../protocol/expression";

export type Kind = "number" | "truth" | "text";

export const VARIABLES = new Map<string, { kind: Kind; about: string }>([
  ["step", { kind: "number", about: "the optimizer step, from 0" }],
  ["rank", { kind: "number", about: "this process's rank" }],
  ["loss", { kind: "number", about: "the loss, without the loss scale" }],
  ["grad_norm", { kind: "number", about: "the L2 norm of the gradients" }],
  ["loss_scale", { kind: "number", about: "the scaler's loss scale" }],
  ["skipped", { kind: "truth", about: "whether the scaler skips this update" }],
  ["layer", { kind: "text", about: 'the layer\'s path, as in layer == "blocks.*"' }],
  ["kind", { kind: "text", about: "the kind of finding or failure, in a checkbox's condition" }],
  ["hits", { kind: "number", about: "how often the rest of the condition has held" }],
]);

export const STATISTICS = new Map([
  ["min", "the lowest finite value"],
  ["max", "the highest finite value"],
  ["absmax", "the largest finite magnitude"],
  ["mean", "the mean of the finite values"],
  ["std", "their standard deviation"],
  ["sum", "their sum"],
  ["norm", "their L2 norm"],
  ["nan", "how many values are NaN"],
  ["inf", "how many values are infinite"],
  ["zeros", "the share of values that are zero"],
  ["underflow", "(tensor, format): the share of non-zero values that a cast flushes to zero"],
  ["saturation", "(tensor, format): the share of values that are past the format's largest"],
]);

/** These take a format, and their results are shares. */
export const CAST_STATISTICS = ["underflow", "saturation"];
export const SCALINGS = ["tensorwise", "rowwise"];

const SHORT_NAMES = { fp16: FLOAT16, bf16: BFLOAT16, e4m3: E4M3FN, e5m2: E5M2, e2m1: E2M1FN };
const NARROW_FORMATS = new Map([
  ...Object.entries(SHORT_NAMES),
  ...FORMATS.filter(({ bits, specials }) => bits <= 16 && specials !== "scale").map(
    (format) => [format.name, format] as const,
  ),
]);
export const FORMAT_NAMES = Object.keys(SHORT_NAMES);

/** Under rounding to nearest, ties to even. */
export function limitsOf(name: string): FormatLimits | undefined {
  const format = NARROW_FORMATS.get(name);
  if (!format) return undefined;
  const { max, minSubnormal, mantissaBits } = format;
  const spacing = 2 ** (Math.floor(Math.log2(max)) - mantissaBits);
  const tieOverflows = (max / spacing) % 2 === 1;
  return { flush: minSubnormal / 2, max, tie: max + spacing / 2, tieOverflows };
}
