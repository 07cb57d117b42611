import type { FloatFormat } from "../../numeric/formats";
import { shortDtype } from "../../protocol/format";
import { argument, type Call, type Trace } from "../python/trace";
import { callOf, inputsOf, lineageOf, numberOf, type Value } from "../python/value";
import type { Report, Rule, Span } from "../rule";
import { dtypesOf, isSixteenBit } from "../torch/dtypes";

/** What may lie between a range of positions and the angles that are made of it. */
const ON_THE_WAY =
  /^(to|type|type_as|half|bfloat16|float|cuda|view|reshape|unsqueeze|expand|repeat|repeat_interleave|transpose|flatten|outer|ger|einsum|matmul|mul|cat|concat|stack)$/;
const POSITION_NAME = /(^|[_.])(pos|positions?)(_ids?|_idx)?$/i;

export const positionsIn16Bits: Rule<"python"> = {
  id: "positions-in-16-bits",
  subject: "python",
  severity: "warning",
  explanation: `bf16 counts exactly only up to 256, and fp16 up to 2048. Beyond that, neighbouring tokens get the same position, and so the same rotary or sinusoidal encoding. The rule follows each \`torch.arange\` that is named as positions or that ends in \`outer\`, \`sin\`, \`cos\` or \`polar\`, and reports the step that makes it 16-bit: a dtype, a cast, or a matrix product under autocast.

Not reported: a range that is known to be short enough, and a cast of the finished sines and cosines.`,
  example: {
    wrong: `import torch
t = torch.arange(4096, dtype=torch.bfloat16)
cos = torch.outer(t, inv_freq).cos()`,
    right: `import torch
t = torch.arange(4096, dtype=torch.float32)
cos = torch.outer(t, inv_freq).cos().to(torch.bfloat16)`,
  },

  *check(trace) {
    const ranges = trace.named("arange").filter(({ path }) => path === "torch.arange");
    if (ranges.length === 0) return;
    const angles = trace
      .named("sin", "cos", "polar")
      .filter(({ path, receiver }) => receiver ?? path.startsWith("torch."))
      .flatMap((call) => call.receiver ?? call.args.at(-1)?.value ?? []);
    const tables = trace.named("outer", "ger").map((call): Value => ({ kind: "result", call }));
    const named = trace.assignments.filter(({ name }) => POSITION_NAME.test(name));
    for (const end of [...angles, ...tables, ...named.map(({ value }) => value)]) {
      for (const value of lineageOf(end, stepsBack)) yield* narrowing(trace, value);
    }
  },
};

function stepsBack(value: Value): Value[] {
  // After a comparison, a remainder or a power, the range no longer stands for positions.
  if (value.kind === "operation") return /^[-+*/@]$/.test(value.operator) ? value.operands : [];
  const call = callOf(value);
  return !call || ON_THE_WAY.test(call.name) ? inputsOf(value) : [];
}

/** Reports `value` if it is where a range of positions first becomes 16-bit. */
function* narrowing(trace: Trace, value: Value): Iterable<Report> {
  const node = value.kind === "operation" ? value.node : callOf(value)?.node;
  const format = dtypesOf(trace).ofTensor(value);
  if (!node || !isSixteenBit(format)) return;
  const isWide = (it: Value) => it === value || !isSixteenBit(dtypesOf(trace).ofTensor(it));
  const counts = lineageOf(value, (it) => stepsBack(it).filter(isWide))
    .map(callOf)
    .filter((call) => call?.path === "torch.arange")
    .flatMap((range) => (range && !isStrided(range) ? [endOf(range)] : []));
  const exactUpTo = 2 ** (format.mantissaBits + 1);
  if (counts.some((end) => end === undefined || end > exactUpTo + 1))
    yield report(node, format, exactUpTo);
}

/** `arange(0, dim, 2)` counts frequencies, not positions. */
function isStrided(range: Call): boolean {
  const step = argument(range, "step", 2);
  return step !== undefined && numberOf(step) !== 1;
}

function endOf(range: Call): number | undefined {
  return numberOf(argument(range, "end", 1) ?? argument(range, "end", 0));
}

function report(at: Span, format: FloatFormat, exactUpTo: number): Report {
  return {
    at,
    message: `Positions are computed in ${shortDtype(format.name)} here, which counts exactly only up to ${exactUpTo}. Later tokens share positions.`,
    fix: "Compute positions and angles in fp32, outside autocast, and cast only the sines and cosines.",
  };
}
