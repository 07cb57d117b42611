// Quantized weights that are recognised, but whose real values are not worked out.
import type { Scheme } from "./scheme";

/** The name of the codes, who writes them so, and what lies beside them in the same layer. */
const FORMS: [codes: RegExp, library: string, parts: RegExp][] = [
  [/(^|\.)qweight$/, "GPTQ or AWQ", /(qzeros|scales|g_idx)$/],
  [/(^|\.)weight_packed$/, "compressed-tensors", /weight_(scale|shape|zero_point|g_idx)$/],
  [/(^|\.)W_q$/, "HQQ", /(?<!bias)$/],
];

/** Older versions of torchao nested the codes in a layout of its own. */
const OLD_TORCHAO = /^(.*weight)\.(original_weight_tensor\.)?tensor_impl\.\w+(_data|_weight)$/;

export const packed: Scheme = (stored, { under }) => {
  if (stored.dtype.kind === "float" && stored.dtype.bits > 8) return undefined;
  const beside = () => under(stored.name.replace(/\.?[^.]*$/, "")).filter((it) => it !== stored);
  const obstacle = (library: string) => `Ulpscope does not unpack ${library} weights`;
  const old = OLD_TORCHAO.exec(stored.name)?.[1];
  if (old) return { name: old, stored, parts: beside(), obstacle: obstacle("older torchao") };

  const form = FORMS.find(([codes]) => codes.test(stored.name));
  if (!form) return undefined;
  const [codes, library, parts] = form;
  return {
    name: stored.name.replace(codes, "$1weight"),
    stored,
    parts: beside().filter(({ name }) => parts.test(name)),
    obstacle: obstacle(library),
  };
};
