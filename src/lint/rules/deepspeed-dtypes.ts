import { bf16Section, isOn, modelDtype, zeroStage } from "../config/deepspeed";
import { type ConfigNode, replaceValue, setting } from "../config/tree";
import type { Report, Rule } from "../rule";

const SPELLINGS = new Map(
  Object.entries({
    fp16: ["fp16", "float16", "half", "torch.float16"],
    bf16: ["bf16", "bfloat16", "torch.bfloat16"],
    fp32: ["fp32", "float32", "float", "torch.float32"],
    int8: ["int8", "torch.int8"],
  }).flatMap(([dtype, names]) => names.map((name) => [name, dtype] as const)),
);

export const deepspeedDtypes: Rule<"deepspeed"> = {
  id: "deepspeed-dtypes",
  subject: "deepspeed",
  severity: "error",
  explanation: `Precision settings that DeepSpeed refuses:

- a dtype name that it does not know. \`communication_data_type\` takes only \`fp16\`, \`bf16\` and \`fp32\`;
- a \`param_dtype\` other than the enabled precision;
- without ZeRO, a \`grad_accum_dtype\` other than the model's;
- 16-bit master weights without ZeRO, and \`bf16_optimizer_states\` without \`bf16_master_weights_and_grads\`.`,
  example: {
    wrong: `{ "bf16": { "enabled": true }, "communication_data_type": "bfloat16" }`,
    right: `{ "bf16": { "enabled": true }, "communication_data_type": "bf16" }`,
  },

  *check(root) {
    const communication = setting(root, "communication_data_type");
    const name = nameIn(communication)?.toLowerCase();
    if (communication && name && !["fp16", "bf16", "fp32"].includes(name)) {
      yield unknownDtype(communication);
    }
    const parameters = setting(root, "data_types", "param_dtype");
    const accumulation = setting(root, "data_types", "grad_accum_dtype");
    const model = modelDtype(root);
    for (const node of [parameters, accumulation, setting(root, "torch_autocast", "dtype")]) {
      const spelling = nameIn(node);
      if (!node || !spelling) continue;
      const dtype = SPELLINGS.get(spelling);
      const mustMatch = node === parameters || (node === accumulation && zeroStage(root) === 0);
      if (!dtype) yield unknownDtype(node);
      else if (mustMatch && model && dtype !== model) {
        yield {
          at: node.at,
          message: `The model is ${model}, and DeepSpeed refuses ${dtype} here${node === accumulation ? " without ZeRO" : ""}.`,
          fix: node === accumulation ? "Remove it, or use ZeRO stage 1." : "Remove it.",
        };
      }
    }
    yield* masterWeights(root);
  },
};

function nameIn(node: ConfigNode | undefined): string | undefined {
  return typeof node?.value === "string" && node.value !== "auto" ? node.value : undefined;
}

function unknownDtype(node: ConfigNode): Report {
  const meant = SPELLINGS.get(String(node.value).toLowerCase());
  return {
    at: node.at,
    message: `DeepSpeed does not take "${node.value}" for ${node.path}.`,
    fix: "Use fp16, bf16 or fp32.",
    quickFix: meant && meant !== "int8" ? replaceValue(node, `"${meant}"`) : undefined,
  };
}

function* masterWeights(root: ConfigNode): Iterable<Report> {
  const bf16Master = setting(bf16Section(root), "bf16_master_weights_and_grads");
  const states = setting(bf16Section(root), "bf16_optimizer_states");
  for (const node of [setting(root, "fp16", "fp16_master_weights_and_grads"), bf16Master, states]) {
    if (!node || !isOn(node) || zeroStage(root) !== 0) continue;
    yield {
      at: node.at,
      message: `DeepSpeed refuses ${node.path} without ZeRO.`,
      fix: "Set zero_optimization.stage to 1, 2 or 3, or remove it.",
    };
  }
  if (states && isOn(states) && isOn(bf16Master) === false) {
    yield {
      at: states.at,
      message: "DeepSpeed refuses bf16 optimizer states with fp32 master weights.",
      fix: "Enable bf16_master_weights_and_grads too, or remove it.",
    };
  }
}
