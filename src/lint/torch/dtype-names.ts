import { BFLOAT16, FLOAT16, FLOAT32, type FloatFormat } from "../../numeric/formats";
import type { Value } from "../python/value";

const NAMES = new Map([
  ["float16", FLOAT16],
  ["half", FLOAT16],
  ["bfloat16", BFLOAT16],
  ["float32", FLOAT32],
  ["float", FLOAT32],
]);

/** For the name of a dtype, or of the method that casts to it. */
export function formatNamed(name: string): FloatFormat | undefined {
  return NAMES.get(name);
}

/** For `torch.float16`, or for the "float16" that transformers also takes. */
export function spelledFormat(value: Value | undefined): FloatFormat | undefined {
  if (value?.kind === "import") return formatNamed(/^torch\.(\w+)$/.exec(value.path)?.[1] ?? "");
  return value?.kind === "literal" ? formatNamed(String(value.value)) : undefined;
}
