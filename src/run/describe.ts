// The words for a run's parts, the same in the sidebar, the debugger and the terminal.
import type { LayerMeasures } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { counted, formatNumber, formatShape, shortDtype } from "../protocol/format";
import type { TensorSummary } from "../protocol/tensor-summary";
import { describeRecordedRecipe } from "../quantize/layer/plans";
import { headroomBits } from "./headroom";
import type { Health } from "./health";
import type { ProcessState } from "./process";
import { isRunning, type Status } from "./run";

/** "fp16 [64, 32] · 1 Inf · -61024 to 64992". The counts come first, as a narrow view cuts the end. */
export function describeTensor(tensor: TensorSummary): string {
  return `${describeType(tensor)} · ${describeValues(tensor)}`;
}

/** "fp16 [64, 32]". */
export function describeType({ dtype, shape }: TensorSummary): string {
  return `${shortDtype(dtype)} ${formatShape(shape)}`;
}

export function describeValues({ min, max, nan, inf, shape }: TensorSummary): string {
  const parts = [
    nan && counted(nan, "NaN", "NaN"),
    inf && counted(inf, "Inf", "Inf"),
    min !== undefined && max !== undefined && `${formatNumber(min)} to ${formatNumber(max)}`,
  ];
  return joinParts(parts) || (shape.includes(0) ? "empty" : "not measured");
}

export function describeHeadroom(tensor: TensorSummary): string | undefined {
  const bits = headroomBits(tensor);
  return bits === undefined ? undefined : `${bits.toFixed(1)} bits`;
}

/** From the weights through the arithmetic to the output, each change once: "fp32 → fp16". */
export function describeDtypes({ parameters, compute, outputs, recipe }: LayerMeasures): string {
  const chain = [parameters[0]?.dtype, compute, outputs[0]?.dtype]
    .filter((dtype) => dtype !== undefined)
    .filter((dtype, index, chain) => dtype !== chain[index - 1])
    .map(shortDtype)
    .join(" → ");
  return recipe ? `${describeRecordedRecipe(recipe)} · ${chain}` : chain;
}

export function describeHealth(health: Health): string {
  switch (health.kind) {
    case "faulty":
      return describeKind(health.finding);
    case "contains":
      return `${describeKind(health.finding)} inside`;
    case "affected":
    case "tolerated":
      return health.inside ? "NaN inside" : `NaN in ${health.where}`;
    case "promoted":
      return `kept in ${shortDtype(health.dtype)}`;
    case "clear":
      return "no fault found";
    case "unmeasured":
      return "not measured";
  }
}

export function describeKind({ kind }: Finding): string {
  return kind.replace(/[-_]/g, " ").replace(/\bnan\b/, "NaN");
}

const CAUSES = new Map<string | undefined, string>([
  ["batch", " from the batch"],
  ["weights", " from a weight change"],
  ["precision", " from rounding"],
]);

/** "overflow in blocks.2.down", "lost update in norm.weight", or just the kind. */
export function describeFinding(finding: Finding): string {
  const from = CAUSES.get(finding.cause) ?? "";
  return describeKind(finding) + from + (finding.module ? ` in ${finding.module}` : "");
}

const OPERATIONS: [aten: RegExp, words: string][] = [
  [
    /^(mm|addmm|bmm|baddbmm|addbmm|matmul|linear|mv|addmv|_scaled_mm|_grouped_mm)$/,
    "matrix multiplication",
  ],
  [/^_?scaled_dot_product/, "attention"],
  [/^convolution/, "convolution"],
  [/^(_to_copy|to)$/, "dtype conversion"],
  [/^mul_?$/, "multiplication"],
  [/^div_?$/, "division"],
  [/^add_?$/, "addition"],
  [/^sub_?$/, "subtraction"],
  [/^pow_?$/, "power"],
];

/** Words for one of torch's operations. The others are shown as calls: "log_softmax()". */
export function describeOperation(op: string): string {
  const [, words] = OPERATIONS.find(([aten]) => aten.test(op)) ?? [];
  return words ?? (/^\w+$/.test(op) ? `${op.replace(/^_+/, "")}()` : op);
}

/** "step 28 · forward · matrix multiplication". The rank is named only in a run that has several. */
export function describeOrigin(finding: Finding, process: ProcessState): string {
  const { step, phase, op } = finding;
  return joinParts([
    step !== undefined && `step ${step}`,
    process.worldSize > 1 && `rank ${finding.rank ?? process.rank}`,
    phase,
    op && describeOperation(op),
  ]);
}

/** Times and not steps, as a silent fault is looked for only on some of the steps that have it. */
export function describeRepeats({ count, lastStep }: Finding): string | undefined {
  if (count < 2) return undefined;
  const until = lastStep === undefined ? "" : `, last on step ${lastStep}`;
  return `Seen ${counted(count, "time")}${until}.`;
}

/** "live, step 120", "stopped at step 28", "finished, 80 steps". */
export function describeProgress(process: ProcessState, status: Status): string {
  const { metrics, stop, end, nextStep } = process;
  if (process.isCancelled && !isRunning(status)) {
    return `ended by Stop, ${counted(nextStep, "step")}`;
  }
  if (end && status === "finished") {
    return `${process.hasEndedBadly ? "failed" : "finished"}, ${counted(end.steps, "step")}`;
  }
  if (stop && status === "stopped") {
    return stop.reason === "entry" ? "waiting for an editor" : `stopped at step ${stop.step}`;
  }
  const step = metrics.latestStep;
  if (process.failure && !isRunning(status)) return `failed on step ${nextStep}`;
  if (status === "killed") return nextStep === 0 ? "killed" : `killed after step ${nextStep - 1}`;
  if (status === "silent") return step === undefined ? "silent" : `silent since step ${step}`;
  return step === undefined ? "starting" : `live, step ${step}`;
}

/** "rank 1", "replica b", or "replica b, rank 1" where a replica has several. */
export function describeLane({ rank, replica, worldSize }: ProcessState): string {
  if (replica === undefined) return `rank ${rank}`;
  return `replica ${replica}${worldSize > 1 ? `, rank ${rank}` : ""}`;
}

/** "rank 1 of 8", or "replica b". Undefined for a process that trains alone. */
export function describeLaneAmong(
  process: ProcessState,
  ranks: readonly ProcessState[],
): string | undefined {
  if (ranks.length < 2) return undefined;
  const size = Math.max(process.worldSize, ranks.length);
  return describeLane(process) + (process.replica === undefined ? ` of ${size}` : "");
}

/** The last part of a path, which may come from another operating system. */
export function fileName(path: string): string {
  return path.replace(/.*[\\/]/s, "");
}

/** With its folder where that is numbered, as in "checkpoint-15/model.safetensors". */
export function checkpointName(path: string): string {
  const [folder = "", name = ""] = path.split(/[\\/]/).slice(-2);
  return /^[a-z_-]*(checkpoint|ckpt|step|iter|epoch)\D*\d+$/i.test(folder)
    ? `${folder}/${name}`
    : fileName(path);
}

export function joinParts(parts: readonly (string | 0 | false | undefined)[]): string {
  return parts.filter(Boolean).join(" · ");
}
