import { FLOAT16, type FloatFormat } from "../../numeric/formats";
import { round } from "../../numeric/rounding";
import { formatNumber, shortDtype } from "../../protocol/format";
import { argument, type Call, type Site, type Trace } from "../python/trace";
import { callOf, numberOf, type Value } from "../python/value";
import type { QuickFix, Rule, Span } from "../rule";
import { dependsOnDtype, dtypesOf, isSixteenBit } from "../torch/dtypes";

/** Where the constant comes in each method's arguments. In torch's functions it is one later. */
const FILL_POSITIONS = new Map([
  ["masked_fill", 1],
  ["masked_fill_", 1],
  ["fill_", 0],
  ["full", 0],
  ["full_like", 0],
  ["new_full", 1],
]);

export const maskOverflow: Rule<"python"> = {
  id: "mask-overflow",
  subject: "python",
  severity: "warning",
  explanation: `A mask constant such as \`-1e9\` is beyond fp16, which ends at 65504, and \`torch.finfo(torch.float32).min\` is beyond bf16 too. \`masked_fill\` and \`full\` raise an overflow error. Arithmetic and \`x[mask] = -1e9\` give \`-inf\`, and a row that is all \`-inf\` has a softmax of NaN.

Only tensors that the file itself makes 16-bit are reported, by a cast or by a matrix product under autocast. An explicit \`-inf\` is not.`,
  example: {
    wrong: `import torch
with torch.autocast("cuda", dtype=torch.float16):
    scores = q @ k.T
    scores = scores.masked_fill(mask, -1e9)`,
    right: `import torch
with torch.autocast("cuda", dtype=torch.float16):
    scores = q @ k.T
    scores = scores.masked_fill(mask, torch.finfo(scores.dtype).min)`,
  },

  *check(trace) {
    for (const { node, site, constant, tensor, fill } of usesOfConstants(trace)) {
      const size = constant && sizeOf(trace, constant, site);
      if (!size || !overflows(FLOAT16, size) || dependsOnDtype(site)) continue;
      const format = dtypesOf(trace).ofTensor(tensor);
      if (!isSixteenBit(format) || !overflows(format, size)) continue;
      yield {
        at: node,
        message: `This tensor is ${shortDtype(format.name)}, which ends at ${formatNumber(format.max)} and cannot hold ${formatNumber(size)}.`,
        fix: `Use torch.finfo(tensor.dtype).${size < 0 ? "min" : "max"}.`,
        quickFix: fill && useFinfo(trace, fill, size),
      };
    }
  },
};

interface Use {
  node: Span;
  site: Site;
  constant?: Value;
  /** What has to hold the constant. */
  tensor?: Value;
  fill?: Call;
}

function* usesOfConstants(trace: Trace): Iterable<Use> {
  for (const call of trace.named(...FILL_POSITIONS.keys())) {
    yield { ...call, constant: fillOf(call), tensor: { kind: "result", call }, fill: call };
  }
  for (const call of trace.named("where")) {
    const arms = [call.receiver ?? [], call.args.slice(1).map(({ value }) => value)].flat();
    yield { ...call, ...splitConstant(arms) };
  }
  for (const { owner, value, site } of trace.itemStores) {
    if (site.statement) yield { node: site.statement, site, constant: value, tensor: owner };
  }
  for (const { operator, operands, node, site } of trace.operations) {
    if (operator !== "*" && operator !== "+" && operator !== "-") continue;
    const { constant, tensor } = splitConstant(operands);
    // A large positive factor is a change of units, not a mask.
    if (operator !== "*" || (numberOf(constant) ?? -1) < 0) yield { node, site, constant, tensor };
  }
}

function overflows(format: FloatFormat, size: number): boolean {
  return Number.isFinite(size) && !Number.isFinite(round(format, size, "non-finite"));
}

function fillOf(call: Call): Value | undefined {
  const position = (FILL_POSITIONS.get(call.name) ?? 0) + (call.receiver ? 0 : 1);
  return argument(call, "value") ?? argument(call, "fill_value", position);
}

function splitConstant(operands: Value[]) {
  const constant = operands.find((it) => numberOf(it) !== undefined || finfoOf(it));
  return { constant, tensor: operands.find((operand) => operand !== constant) };
}

function finfoOf(value: Value): Call | undefined {
  const call = value.kind === "attribute" && /^(min|max)$/.test(value.name) && callOf(value.owner);
  return call && call.path === "torch.finfo" ? call : undefined;
}

function sizeOf(trace: Trace, constant: Value, site: Site): number | undefined {
  const finfo = finfoOf(constant);
  if (!finfo || constant.kind !== "attribute") return numberOf(constant);
  const format = dtypesOf(trace).named(finfo.args[0]?.value, site);
  return format && (constant.name === "min" ? -format.max : format.max);
}

function useFinfo(trace: Trace, fill: Call, size: number): QuickFix | undefined {
  const { name, node, receiver, site } = fill;
  const torch = site.scope.lookup("torch");
  const tensor = node.callee.kind === "attribute" ? node.callee.owner : undefined;
  const constant = node.args[1];
  const isCertain =
    name.startsWith("masked_fill") &&
    torch?.kind === "import" &&
    tensor?.kind === "name" &&
    receiver !== undefined &&
    (constant?.key ?? "value") === "value";
  if (!isCertain || !constant) return undefined;
  const insert = `torch.finfo(${trace.source(tensor)}.dtype).${size < 0 ? "min" : "max"}`;
  const { from, to } = constant.value;
  return { title: `Use ${insert}`, edits: [{ from, to, insert }] };
}
