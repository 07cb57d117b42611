import { isImplied } from "../python/trace";
import { callOf } from "../python/value";
import type { Rule } from "../rule";
import { halfWeightCause } from "../torch/half-weights";
import { isSurelyScaler, stepsOf } from "../torch/training";

export const scalerFp16Parameters: Rule<"python"> = {
  id: "scaler-fp16-parameters",
  subject: "python",
  severity: "warning",
  explanation: `\`GradScaler\` raises "Attempting to unscale FP16 gradients" when a parameter that it trains is fp16. Mixed precision keeps the trained weights in fp32 and lets autocast make the 16-bit copies.

It is \`info\` when the cast and the scaler depend on different conditions. Not reported: frozen weights, fp32 master copies, and a model that is cast back or is handed to other code first, as when LoRA adapters are added.`,
  example: {
    wrong: `import torch
model = torch.nn.Linear(8, 8).half()
optimizer = torch.optim.SGD(model.parameters())
scaler = torch.amp.GradScaler()
scaler.step(optimizer)`,
    right: `import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
scaler = torch.amp.GradScaler()
scaler.step(optimizer)`,
  },

  *check(trace) {
    for (const step of stepsOf(trace)) {
      // FSDP's ShardedGradScaler takes fp16 gradients.
      if (!step.scaler || callOf(step.scaler)?.name === "ShardedGradScaler") continue;
      const cause = halfWeightCause(trace, step);
      if (!cause) continue;
      const { site } = step.call;
      const isAlwaysScaled = isSurelyScaler(step.scaler) && isImplied(site, cause.site);
      yield {
        at: cause.node,
        severity: isAlwaysScaled || isImplied(cause.site, site) ? "warning" : "info",
        message:
          "This leaves trained weights in fp16, and GradScaler refuses to unscale fp16 gradients.",
        fix: "Keep the weights that are trained in fp32. Autocast casts them for each operation.",
      };
    }
  },
};
