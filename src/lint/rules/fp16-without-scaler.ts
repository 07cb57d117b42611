import { FLOAT16 } from "../../numeric/formats";
import { type Call, type Context, mayHoldAt, mayPrecede, type Trace } from "../python/trace";
import { callOf, inputsOf, lineageOf, nameOf, numberOf, type Value } from "../python/value";
import type { Rule } from "../rule";
import {
  type Autocast,
  autocastAt,
  isOffAt,
  isWithoutGradients,
  soleFormat,
} from "../torch/autocast";
import { isFrozen } from "../torch/half-weights";
import { wholeOf } from "../torch/modules";
import { backwardsOf, isScaler, stepsOf } from "../torch/training";

/** A loss that is multiplied by this much or more is being scaled by hand. */
const SMALLEST_LOSS_SCALE = 64;

export const fp16WithoutScaler: Rule<"python"> = {
  id: "fp16-without-scaler",
  subject: "python",
  severity: "warning",
  explanation: `Under fp16 autocast the backward pass runs in fp16 too, where a gradient below 3e-8 becomes zero. A \`GradScaler\` multiplies the loss to keep the gradients in range. fp16 is autocast's default on CUDA. bf16 needs no scaler.

It is \`info\` when fp16 is only one of the dtypes that may be chosen. Not reported: inference, a loss that is scaled by hand or on another branch, and a backward pass that Accelerate, Fabric or DeepSpeed runs.`,
  example: {
    wrong: `import torch
with torch.autocast("cuda"):
    loss = model(batch)
loss.backward()
optimizer.step()`,
    right: `import torch
with torch.autocast("cuda", dtype=torch.bfloat16):
    loss = model(batch)
loss.backward()
optimizer.step()`,
  },

  *check(trace) {
    if (trace.named("set_autocast_dtype", "set_autocast_gpu_dtype").length > 0) return;
    const steps = stepsOf(trace);
    const scalings = trace.named("scale", "scale_loss").filter(({ name, receiver }) => {
      return name === "scale_loss" || isScaler(receiver);
    });
    for (const { call, loss, via } of backwardsOf(trace)) {
      if (via || scalings.some(({ site }) => site.walk === call.site.walk)) continue;
      if (!steps.some((step) => mayPrecede(call.site, step.call.site))) continue;
      if (isScaledByHand(loss) || isScaledElsewhere(trace, loss, call)) continue;
      const blocks = new Map<Context, Autocast>();
      for (const value of lineageOf(loss, differentiableInputs)) {
        const site = value.kind === "operation" ? value.site : callOf(value)?.site;
        const autocast = site && carriesGradient(value) ? autocastAt(site) : undefined;
        if (autocast?.formats.includes(FLOAT16)) blocks.set(autocast.context, autocast);
      }
      for (const autocast of blocks.values()) {
        const isOtherBranch =
          !mayHoldAt(autocast.call.site.guards, call.site) ||
          isOffAt(autocast, call.site, trace.text);
        if (isOtherBranch || runsOnlyFrozenModels(trace, autocast.context)) continue;
        const isSure = soleFormat(autocast) === FLOAT16;
        yield {
          at: autocast.context.node,
          severity: isSure ? "warning" : "info",
          message: `This ${isSure ? "trains" : "may train"} in fp16 with no loss scaling, so gradients below 3e-8 become zero.`,
          fix: "Scale the loss with a torch.amp.GradScaler, or use dtype=torch.bfloat16.",
        };
      }
    }
  },
};

/** Another branch may hand the loss to a helper or a library that scales it. */
function isScaledElsewhere(trace: Trace, loss: Value, backward: Call): boolean {
  return (
    backward.site.guards.length > 0 &&
    trace.calls.some(
      (call) =>
        call !== backward &&
        call.args.some(({ value }) => value === loss) &&
        /backward|scale/i.test(call.name),
    )
  );
}

function carriesGradient(value: Value): boolean {
  const site = value.kind === "operation" ? value.site : callOf(value)?.site;
  return callOf(value)?.name !== "detach" && !(site && isWithoutGradients(site));
}

function differentiableInputs(value: Value): Value[] {
  return carriesGradient(value) ? inputsOf(value) : [];
}

/** As when a frozen encoder runs in fp16, and the model that is trained runs outside the block. */
function runsOnlyFrozenModels(trace: Trace, context: Context): boolean {
  const calls = trace.calls.filter(({ site }) => site.contexts.includes(context));
  const frozen = calls.filter(({ callee, site }) => isFrozen(trace, wholeOf(callee), site));
  const isOtherModel = (call: Call) => !call.path && !call.receiver && !frozen.includes(call);
  return frozen.length > 0 && !calls.some(isOtherModel);
}

/** Looks only at the last arithmetic on the loss, not at the model's. */
function isScaledByHand(loss: Value): boolean {
  const arithmetic = lineageOf(loss, (value) => (value.kind === "operation" ? value.operands : []));
  return arithmetic.some(
    (value) =>
      (value.kind === "operation" &&
        value.operator === "*" &&
        value.operands.some((factor) => (numberOf(factor) ?? 0) >= SMALLEST_LOSS_SCALE)) ||
      (/scale(?!d_dot)/i.test(callOf(value)?.name ?? nameOf(value)) && !isDisabledScale(value)),
  );
}

function isDisabledScale(value: Value): boolean {
  return /GradScaler$/.test(callOf(callOf(value)?.receiver)?.name ?? "");
}
