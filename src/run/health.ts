// Whether a layer is in trouble. Only a finding says so: an Inf may be a mask, and a NaN may be
// missing data or a step that the scaler skips.
import type { LayerMeasures } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { TensorSummary } from "../protocol/tensor-summary";

export type Health =
  /** An error or a warning names this layer. */
  | { kind: "faulty"; finding: Finding }
  /** One names a layer below it. */
  | { kind: "contains"; finding: Finding }
  /** It, or a layer `inside` it, held NaN on a step where a fault was found elsewhere. */
  | { kind: "affected"; where: NanPlace; inside?: true }
  /** It held NaN, and no finding covers that step. */
  | { kind: "tolerated"; where: NanPlace; inside?: true }
  /** It is kept in higher precision, and no fault has named it since. */
  | { kind: "promoted"; dtype: string }
  | { kind: "clear" }
  | { kind: "unmeasured" };

export type NanPlace = "output" | "weights" | "gradient";

export interface HealthEvidence {
  measures?: LayerMeasures;
  /** The findings that name the layer or one of its parameters. */
  findings: readonly Finding[];
  children: readonly Health[];
  /** Whether an error was seen on the step of `measures`. */
  onFaultStep: boolean;
  promotion?: Promotion;
}

export interface Promotion {
  dtype: string;
  /** The step that was held. The layer is wider from the next. */
  step: number;
  /** Whether `measures` are from before that. */
  isUnmeasured: boolean;
}

export function judge(evidence: HealthEvidence): Health {
  const { measures, findings, children, onFaultStep, promotion } = evidence;
  const own = gravest(findings.filter((finding) => !(promotion && addresses(promotion, finding))));
  const below = gravest(children.flatMap((child) => ("finding" in child ? child.finding : [])));
  if (own && (own.severity === "error" || below?.severity !== "error")) {
    return { kind: "faulty", finding: own };
  }
  if (below) return { kind: "contains", finding: below };

  const where = measures && placeOfNan(measures);
  if (promotion && (promotion.isUnmeasured || !where)) {
    return { kind: "promoted", dtype: promotion.dtype };
  }
  if (where) return { kind: onFaultStep ? "affected" : "tolerated", where };
  const holders = children.filter((child) => "where" in child);
  const holder = holders.find((child) => child.where !== "gradient") ?? holders[0];
  if (holder) return { ...holder, inside: true };

  // Weights alone, as inside a compiled region, say nothing of what the layer computes.
  if (measures?.outputs.some(isMeasured)) return { kind: "clear" };
  // A container that is never called, such as a ModuleList, is as its children are.
  const allClear = children.length > 0 && children.every(({ kind }) => kind !== "unmeasured");
  return { kind: allClear ? "clear" : "unmeasured" };
}

export function isFaultStep(step: number, findings: readonly Finding[]): boolean {
  return findings.some(
    ({ severity, step: first, lastStep = first }) =>
      severity === "error" && first !== undefined && first <= step && step <= (lastStep ?? first),
  );
}

/** A promotion widens a layer's arithmetic, and does nothing for its weights or their updates. */
function addresses({ step }: Promotion, finding: Finding): boolean {
  const isArithmetic = finding.phase === "forward" || finding.phase === "backward";
  return isArithmetic && (finding.lastStep ?? finding.step ?? Infinity) <= step;
}

function gravest(findings: readonly Finding[]): Finding | undefined {
  return (
    findings.find(({ severity }) => severity === "error") ??
    findings.find(({ severity }) => severity === "warning")
  );
}

function isMeasured(tensor: TensorSummary): boolean {
  return tensor.nan !== undefined;
}

function placeOfNan(measures: LayerMeasures): NanPlace | undefined {
  const holdsNan = (tensor: TensorSummary | undefined) => (tensor?.nan ?? 0) > 0;
  const { outputs, outputGradient, parameters } = measures;
  if (parameters.some(holdsNan)) return "weights";
  if (outputs.some(holdsNan)) return "output";
  if (holdsNan(outputGradient) || parameters.some(({ gradient }) => holdsNan(gradient))) {
    return "gradient";
  }
  return undefined;
}
