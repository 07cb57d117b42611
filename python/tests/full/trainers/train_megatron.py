"""Megatron-core's GPT, DDP, optimizer and schedule. Arguments: the dtype, then any options."""

import dataclasses
import hashlib
import sys

import common
import cuda_on_cpu  # noqa: F401
import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

RECOMPUTED = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}

dtype, options = getattr(torch, sys.argv[1]), sys.argv[2:]
precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
stages = 2 if "pipeline" in options else 1
width = 2 if "tensor" in options else 1
parallel_state.initialize_model_parallel(width, pipeline_model_parallel_size=stages)
first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)  # It fills Megatron's placeholder gradients with NaN.
model_parallel_cuda_manual_seed(0)
if common.IS_COMPARED:
    torch.manual_seed(0)  # The stand-in for CUDA has left each rank with a seed of its own.
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=2,
    pipeline_model_parallel_size=stages,
    tensor_model_parallel_size=width,
    **(RECOMPUTED if "recomputed" in options else {}),
    **({"hidden_dropout": 0, "attention_dropout": 0} if common.IS_COMPARED else {}),
    pipeline_dtype=dtype,
    use_cpu_initialization=True,
    deallocate_pipeline_outputs=True,  # as in Megatron-LM. It bypasses torch.autograd.backward.
    gradient_accumulation_fusion="fused" in options,
    calculate_per_token_loss="per-token" in options,
    **precision,
)


def build(config):
    spec = get_gpt_layer_local_spec()
    model = GPTModel(config, spec, len(common.WORDS), 8, pre_process=first, post_process=last)
    if first:
        model.embedding.word_embeddings.register_forward_hook(
            lambda _, args, x: common.unit_length(x * (args[0] != common.BLANK)[..., None])
        )
    if "tensor" in options or common.FAULT == "silent":
        model.decoder.layers[1].mlp.linear_fc1.register_forward_hook(
            lambda _, args, output: (common.spoil(output[0]), output[1])
        )
    return model


model = bare = build(config)
if dtype is not torch.float32:
    model = Float16Module(config, model)
is_sharded = {"use_distributed_optimizer": "distributed" in options}
ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **is_sharded)
model = DistributedDataParallel(config, ddp, model)
settings = OptimizerConfig(
    lr=1e-3, clip_grad=0.1, initial_loss_scale=2**15, hysteresis=1, **is_sharded, **precision
)
optimizer = get_megatron_optimizer(settings, [model])
config.grad_scale_func, config.finalize_model_grads_func = (
    optimizer.scale_loss,
    finalize_model_grads,
)
config.no_sync_func = model.no_sync
generator = torch.Generator().manual_seed(rank // (stages * width))


def forward_step(batches, model):
    tokens = next(batches)

    def loss_of(losses):
        counted = losses[:, :2] if "uneven" in options and rank else losses
        total, count = counted.float().sum(), counted.numel()
        return total, torch.tensor(count, dtype=torch.int), {"sum": total.item(), "count": count}

    positions = torch.arange(8).expand(2, 8)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]), loss_of


def measure(tokens):
    wide = build(dataclasses.replace(config, bf16=False, params_dtype=torch.float32))
    wide.load_state_dict(bare.state_dict())
    common.exit_with_error(bare, wide, lambda it: forward_step(iter([tokens]), it)[0].float().sum())


for step in range(common.STEPS):
    batches = torch.randint(common.BLANK + 1, len(common.WORDS), (2, 2, 9), generator=generator)
    if (step, rank) == (common.BAD_STEP, torch.distributed.get_world_size() - 1):
        batches[0, 1, 3] = common.BLANK
    if common.IS_MEASURED:
        measure(batches[-1])
    model.zero_grad_buffer()
    optimizer.zero_grad()
    parts = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=[model],
        num_microbatches=2,
        seq_length=8,
        micro_batch_size=2,
    )
    _, norm, _ = optimizer.step()
    gradients = torch.cat([it.main_grad.flatten() for it in model.parameters()])
    print(step, hashlib.sha256(gradients.numpy()).hexdigest())
    sums = torch.tensor([float(sum(part[key] for part in parts)) for key in ("sum", "count")])
    torch.distributed.all_reduce(sums)
    common.log(step, sums[0] / sums[1], "nan" if norm is None else norm)
torch.distributed.barrier()
