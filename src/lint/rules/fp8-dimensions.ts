import { argument, type Call, hasSpread, type Trace } from "../python/trace";
import { callOf, constantOf, numberOf, optionsOf } from "../python/value";
import type { Rule } from "../rule";
import { membersOf } from "../torch/modules";
import { unwrap } from "../torch/wrappers";

const MULTIPLE = 16;
const ENGINE_LINEAR = /^transformer_engine\..*\.(LayerNorm)?Linear$/;
const ENGINE_AUTOCAST = /^transformer_engine\..*\.(fp8_)?autocast$/;

export const fp8Dimensions: Rule<"python"> = {
  id: "fp8-dimensions",
  subject: "python",
  severity: "warning",
  explanation: `The fp8 matrix kernels take only dimensions that are multiples of 16, and the job fails on its first step. The rule checks the linear layers of a model given to torchao's \`convert_to_float8_training\`, and Transformer Engine's linear layers when they are called under its fp8 autocast. A vocabulary of 50257 is the usual cause.

Not reported: a conversion with a \`module_filter_fn\`, or with a config that may pad or emulate.`,
  example: {
    wrong: `import torch
from torchao.float8 import convert_to_float8_training
model = torch.nn.Sequential(torch.nn.Linear(768, 50257))
convert_to_float8_training(model)`,
    right: `import torch
from torchao.float8 import convert_to_float8_training
model = torch.nn.Sequential(torch.nn.Linear(768, 50272))
convert_to_float8_training(model)`,
  },

  *check(trace) {
    for (const linear of [...convertedLinears(trace), ...engineLinears(trace)]) {
      const refused = ["in_features", "out_features"].flatMap((name, position) => {
        const size = numberOf(argument(linear, name, position));
        return size && size % MULTIPLE !== 0 ? [{ name, size }] : [];
      });
      if (refused.length === 0) continue;
      const sizes = refused.map(({ name, size }) => `${name} is ${size}`);
      const padded = refused.map(
        ({ size }) => `${size} to ${Math.ceil(size / MULTIPLE) * MULTIPLE}`,
      );
      yield {
        at: linear.node,
        message: `This layer runs in fp8, whose kernels need multiples of ${MULTIPLE}, but ${sizes.join(" and ")}.`,
        fix: `Pad ${padded.join(" and ")}, or leave this layer out of fp8.`,
      };
    }
  },
};

function convertedLinears(trace: Trace): Call[] {
  return trace
    .named("convert_to_float8_training")
    .filter((call) => call.path.startsWith("torchao.") && convertsEveryLinear(call))
    .flatMap((call) => argument(call, "module", 0) ?? [])
    .flatMap(membersOf)
    .flatMap((member) => callOf(member) ?? [])
    .filter(({ path }) => path === "torch.nn.Linear");
}

function convertsEveryLinear(conversion: Call): boolean {
  const given = (name: string) => {
    const value = argument(conversion, name);
    return constantOf(value) === null ? undefined : value;
  };
  const isStrict = optionsOf(given("config")).every((config) => {
    const made = callOf(config);
    if (!made?.path.startsWith("torchao.") || hasSpread(made)) return false;
    return !argument(made, "pad_inner_dim") && !argument(made, "emulate");
  });
  return isStrict && !given("module_filter_fn") && !hasSpread(conversion);
}

function engineLinears(trace: Trace): Call[] {
  if (trace.named("fp8_autocast", "autocast").length === 0) return [];
  return trace.calls.flatMap(({ callee, site }) => {
    const autocast = site.contexts
      .map(({ value }) => callOf(value))
      .findLast((call) => ENGINE_AUTOCAST.test(call?.path ?? ""));
    if (!autocast || constantOf(argument(autocast, "enabled", 0)) === false) return [];
    // The layers of a model that this file defines are seen as its forward calls them.
    const called = unwrap(callee).kind === "instance" ? [] : membersOf(callee);
    return called.flatMap((it) => callOf(it) ?? []).filter(({ path }) => ENGINE_LINEAR.test(path));
  });
}
