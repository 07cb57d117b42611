import { FLOAT16 } from "../../numeric/formats";
import { round } from "../../numeric/rounding";
import { argument, type Call, hasSpread, isImplied, type Trace } from "../python/trace";
import { callOf, constantOf, numberOf, optionsOf, type Value } from "../python/value";
import type { Report, Rule, Span } from "../rule";
import { autocastAt } from "../torch/autocast";
import { dependsOnDtype, dtypesOf } from "../torch/dtypes";
import { halfWeightCause } from "../torch/half-weights";
import { type Step, stepsOf } from "../torch/training";
import { unwrap } from "../torch/wrappers";

const DEFAULT_OPTIMIZER_EPS = new Map([
  ["torch.optim.Adam", 1e-8],
  ["torch.optim.AdamW", 1e-8],
  ["torch.optim.Adamax", 1e-8],
  ["torch.optim.NAdam", 1e-8],
  ["torch.optim.RMSprop", 1e-8],
  ["torch.optim.Adagrad", 1e-10],
]);
const DEFAULT_NORMALIZE_EPS = 1e-12;

export const epsUnderflow: Rule<"python"> = {
  id: "eps-underflow",
  subject: "python",
  severity: "warning",
  explanation: `fp16 rounds everything below 3e-8 to zero, so such an epsilon guards nothing, and the division or logarithm after it gives NaN or Inf. The rule looks at sums, \`clamp\`, \`F.normalize\`, and Adam and its relatives when they train fp16 weights.

Only tensors that the file itself makes fp16 are reported. The \`eps\` of torch's norm layers and of fused optimizers is not: their kernels add it in fp32.`,
  example: {
    wrong: `import torch
x = x.half()
y = x / (x.abs().amax() + 1e-8)`,
    right: `import torch
x = x.float()
y = x / (x.abs().amax() + 1e-8)`,
  },

  *check(trace) {
    const isHalf = (tensor?: Value) => dtypesOf(trace).ofTensor(tensor) === FLOAT16;
    for (const { operator, operands, node, site } of trace.operations) {
      const eps = operator === "+" && operands.map(numberOf).find(vanishes);
      if (eps && operands.some(isHalf) && !dependsOnDtype(site)) yield inTensor(node, eps);
    }
    for (const call of trace.named("clamp", "clamp_", "clamp_min", "clamp_min_", "clip")) {
      if (dependsOnDtype(call.site)) continue;
      const eps = numberOf(argument(call, "min", call.receiver ? 0 : 1));
      if (vanishes(eps) && isHalf(call.receiver ?? call.args[0]?.value))
        yield inTensor(call.node, eps);
    }
    for (const call of trace.named("normalize")) {
      const eps = epsOf(call, 3, DEFAULT_NORMALIZE_EPS);
      // Autocast takes the norm in fp32.
      if (call.path !== "torch.nn.functional.normalize" || autocastAt(call.site)) continue;
      if (vanishes(eps) && isHalf(argument(call, "input", 0))) yield inTensor(call.node, eps);
    }
    yield* inOptimizers(trace);
  },
};

function vanishes(eps: number | undefined): eps is number {
  return eps !== undefined && eps > 0 && round(FLOAT16, eps, "non-finite") === 0;
}

function epsOf(call: Call, position: number, fallback: number | undefined): number | undefined {
  const given = argument(call, "eps", position);
  if (given) return numberOf(given);
  return hasSpread(call) ? undefined : fallback;
}

function inTensor(at: Span, eps: number): Report {
  return {
    at,
    message: `This tensor is fp16, where an eps of ${eps} rounds to 0 and guards nothing.`,
    fix: "Do this step in fp32, or use an eps of at least 1e-4.",
  };
}

/** An optimizer that the file only makes is judged as it is made, unless a library wraps it. */
function handedBack(trace: Trace): Step[] {
  const made = trace.calls.filter(({ path }) => DEFAULT_OPTIMIZER_EPS.has(path));
  if (made.length === 0) return [];
  const untouched = new Set(made);
  const touch = (value?: Value) => {
    for (const it of optionsOf(value)) if (it.kind === "result") untouched.delete(it.call);
  };
  for (const { receiver, args } of trace.calls) {
    touch(receiver);
    for (const { value } of args) touch(value);
  }
  return [...untouched].map((call) => ({ call, optimizer: { kind: "result", call } }));
}

function* inOptimizers(trace: Trace): Iterable<Report> {
  for (const step of [...stepsOf(trace), ...handedBack(trace)]) {
    const made = callOf(unwrap(step.optimizer));
    const fallback = DEFAULT_OPTIMIZER_EPS.get(made?.path ?? "");
    // With a scaler, the step fails before eps matters, and another rule says so.
    if (!made || !fallback || step.scaler) continue;
    const fused = argument(made, "fused");
    const eps = epsOf(made, made.name === "Adagrad" ? 5 : 3, fallback);
    const cause =
      vanishes(eps) && (!fused || constantOf(fused) === false) && halfWeightCause(trace, step);
    if (!cause) continue;
    yield {
      at: made.node,
      severity: isImplied(cause.site, step.call.site) ? "warning" : "info",
      message: `${made.name} trains fp16 weights here, where its eps of ${eps} rounds to 0. A weight with a tiny or zero gradient is then divided by 0.`,
      fix: "Keep the trained weights in fp32, or pass eps=1e-4.",
    };
  }
}
