// Each config with what is reported on it. The full tests hold the libraries to the same table.

const fp16 = (settings: object) => ({ fp16: { enabled: true, ...settings } });
const bf16 = (settings: object = {}) => ({ bf16: { enabled: true, ...settings } });
const zero = (stage: number | string, settings: object) => ({
  zero_optimization: { stage, ...settings },
});

const ZERO = '"zero_optimization": {"stage": 2}';

/** A string is the file's text. */
export const DEEPSPEED: [config: object | string, reports: string[]][] = [
  [`{\n"fp16": {"enabled": false,\n${ZERO}\n}`, ["error config-syntax"]],
  [`{\n"optimizer": {"params": {}\n,\n${ZERO}\n}`, ["error config-syntax"]],
  ['{\n"fp16": {\n"ena', ["error config-syntax"]],
  [`{\n"steps_per_print": 5},\n${ZERO}\n}`, ["error config-syntax"]],
  [`{\n${ZERO},\n"name": "run\n}`, ["error config-syntax"]],
  [`{\n${ZERO},\n"betas": [0.9, 0.95\n}`, ["error config-syntax"]],
  [`{\n"steps_per_print": 5\n${ZERO}\n}`, ["warning config-syntax"]],
  ["{\nzero_optimization: {\nstage: 2\n}\n}", ["warning config-syntax"]],
  [`{\n// A comment\n${ZERO},\n}`, []],
  [{ fp16: { enabled: "True" }, bf16: { enabled: "YES" } }, ["error deepspeed-both-precisions"]],
  [fp16({ fp16_master_weights_and_grads: "True" }), ["error deepspeed-dtypes"]],
  [fp16({ loss_scale: 128, consecutive_hysteresis: "False" }), []],
  [zero(3, { offload_param: { device: "CPU" } }), ["error deepspeed-offload"]],
  [{ ...bf16(), data_types: { param_dtype: "BF16" } }, ["error deepspeed-dtypes"]],
  [{ ...fp16({}), ...bf16() }, ["error deepspeed-both-precisions"]],
  [{ ...fp16({}), bfloat16: { enabled: true } }, ["error deepspeed-both-precisions"]],
  [{ fp16: { enabled: "auto" }, ...bf16() }, []],
  [{ fp16: { enabled: false, loss_scale: 0, loss_scale_window: 0 }, ...bf16() }, []],
  [fp16({ loss_scale: -1 }), ["error deepspeed-loss-scale"]],
  [fp16({ loss_scale_window: 0 }), ["error deepspeed-loss-scale"]],
  [fp16({ loss_scale: "0", loss_scale_window: "0" }), ["error deepspeed-loss-scale"]],
  [fp16({ loss_scale: "128", hysteresis: "2" }), []],
  [zero("2", { offload_param: { device: "cpu" } }), ["warning deepspeed-offload"]],
  [fp16({ min_loss_scale: 0 }), ["error deepspeed-loss-scale"]],
  [fp16({ min_loss_scale: 1e-10 }), ["error deepspeed-loss-scale"]],
  [bf16({ loss_scale: 0 }), ["error deepspeed-loss-scale"]],
  [fp16({ initial_scale_power: 65536 }), ["warning deepspeed-loss-scale"]],
  [fp16({ initial_scale_power: 4, min_loss_scale: 64 }), ["warning deepspeed-loss-scale"]],
  [fp16({ loss_scale: 128, hysteresis: 4 }), ["warning deepspeed-loss-scale"]],
  [fp16({ loss_scale: 128, hysteresis: 2, loss_scale_window: 1000 }), []],
  [fp16({ loss_scale: "auto", initial_scale_power: "auto", hysteresis: 4 }), []],
  [fp16({ loss_scale: 0, initial_scale_power: 32, min_loss_scale: 1 }), []],
  [{ ...fp16({ loss_scale: 128 }), optimizer: { type: "Lamb" } }, ["error deepspeed-loss-scale"]],
  [{ ...bf16(), communication_data_type: "bfloat16" }, ["error deepspeed-dtypes"]],
  [{ ...bf16(), communication_data_type: "FP32" }, []],
  [{ ...bf16(), data_types: { grad_accum_dtype: "fp32" } }, ["error deepspeed-dtypes"]],
  [{ ...bf16(), ...zero(1, {}), data_types: { grad_accum_dtype: "fp32" } }, []],
  [{ ...bf16(), data_types: { param_dtype: "fp16" } }, ["error deepspeed-dtypes"]],
  [{ ...bf16(), data_types: { param_dtype: "bfloat16" } }, []],
  [{ ...zero(1, {}), torch_autocast: { enabled: true, dtype: "fp8" } }, ["error deepspeed-dtypes"]],
  [fp16({ fp16_master_weights_and_grads: true }), ["error deepspeed-dtypes"]],
  [{ ...bf16({ bf16_optimizer_states: true }), ...zero(2, {}) }, ["error deepspeed-dtypes"]],
  [zero(3, { offload_param: { device: "disk" } }), ["error deepspeed-offload"]],
  [zero(3, { offload_optimizer: { device: "nvme" } }), ["error deepspeed-offload"]],
  [zero(2, { offload_optimizer: { device: "cpu", ratio: 0.5 } }), ["error deepspeed-offload"]],
  [zero(2, { offload_param: { device: "cpu" } }), ["warning deepspeed-offload"]],
  [zero(0, { offload_optimizer: { device: "cpu" } }), ["warning deepspeed-offload"]],
  [zero(2, { offload_param: { device: "none" } }), []],
  [zero("auto", { offload_param: { device: "cpu" }, offload_optimizer: { device: "auto" } }), []],
];

const local = (settings: string) => `distributed_type: 'NO'\n${settings}\n`;
const deepspeed = (settings: string, rest = "") =>
  `distributed_type: DEEPSPEED\nnum_processes: 1\ndeepspeed_config: {${settings}}\n${rest}\n`;

export const ACCELERATE: [config: string, reports: string[]][] = [
  [local("dynamo_config:\n\tdynamo_backend: EAGER"), ["error config-syntax"]],
  [local("mixed_precision:\tbf16"), ["error config-syntax"]],
  [local("mixed_precision: bf16\t# note"), ["error config-syntax"]],
  [local("main_training_function: a\tb"), ["error config-syntax"]],
  [`\t${local("")}`, ["error config-syntax"]],
  [`compute_environment: LOCAL_MACHINE\n  ${local("")}`, ["error config-syntax"]],
  [local("main_training_function: 'main"), ["error config-syntax"]],
  [local("use_cpu:true"), ["error config-syntax"]],
  [local("---\nuse_cpu: true"), ["error config-syntax"]],
  [
    `compute_environment: LOCAL_MACHINE\n${deepspeed("zero_stage: 2").toLowerCase()}`,
    ["error accelerate-deepspeed"],
  ],
  ["distributed_type:FSDP\n", ["error config-syntax"]],
  [local("#\tnote\nmain_training_function: 'a\tb'"), []],
  [local("main_training_function: |\n  a\tb\nuse_cpu: true\nuse_cpu: false"), []],
  [local("mixed_precision: FP8\nfp8_config: {backend: te, fp8_format: hybrid}"), []],
  [deepspeed("zero_stage: 3, offload_param_device: CPU, offload_optimizer_device: None"), []],
  [deepspeed("zero_stage: 2, offload_param_device: Cpu"), ["warning accelerate-deepspeed"]],
  [local("mixed_precision: no"), ["error accelerate-precision"]],
  [local("mixed_precision: bfloat16"), ["error accelerate-precision"]],
  [local("bf16: true"), ["error accelerate-precision"]],
  [local("fp16: true\nmixed_precision: bf16"), ["warning accelerate-precision"]],
  [local("mixed_precision: 'no'"), []],
  [local("mixed_precision: BF16"), []],
  [local("mixed_precision:"), []],
  [local("fp16: true"), []],
  [
    local("mixed_precision: fp8\nfp8_config: {backend: TE, fp8_format: E4M3FN}"),
    ["error accelerate-precision"],
  ],
  [
    deepspeed("deepspeed_config_file: ds.json", "mixed_precision: bf16"),
    ["error accelerate-deepspeed"],
  ],
  [deepspeed("deepspeed_config_file: ds.json, zero_stage: 2"), ["error accelerate-deepspeed"]],
  [deepspeed("deepspeed_config_file: ds.json, zero3_init_flag: false"), []],
  [deepspeed("zero_stage: 2, offload_param_device: cpu"), ["warning accelerate-deepspeed"]],
  [deepspeed("zero_stage: 2, offload_param_device: none", "mixed_precision: bf16"), []],
];
