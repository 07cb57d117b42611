"""A recipe for torchtitan's own trainer: its Llama under FSDP2, with its chunked loss.

torchtitan has no CPU support, so its device module is replaced here. A CPU has no backward for its
attention kernels, and no `mm` with a wider result, so plain operations stand in for those.
"""

import functools
import os
import sys
import zlib
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule

CPU = SimpleNamespace(
    **dict.fromkeys(
        ("set_device", "empty_cache", "reset_peak_memory_stats", "synchronize"), lambda *_: None
    ),
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
)


def _wide_product(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


def _wide_sum(total, left, right, out_dtype, *, out):
    return out.copy_(total + _wide_product(left, right, out_dtype))


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("mm.dtype", _wide_product, "CPU")
kernels.impl("addmm.dtype_out", _wide_sum, "CPU")


def make_comparable(common):
    from torch.distributed.tensor import distribute_tensor
    from torchtitan.training_engine import TrainingEngine

    def fill(model, dtype=None):
        for name, weight in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            whole = torch.randn(weight.shape, generator=generator) / 16 + ("norm" in name)
            whole = whole.bfloat16().to(dtype or weight.dtype)
            if dtype:
                weight.data = whole
            else:
                layout = weight.device_mesh, weight.placements
                weight.detach().copy_(distribute_tensor(whole, *layout, src_data_rank=None))
        return model

    def initialize(engine, original=TrainingEngine._initialize_model, **options):
        original(engine, **options)
        fill(engine.model_parts[0])

    def measure(engine, *, inputs, labels, model_kwargs, loss_kwargs):
        def loss_of(model):
            return torch.nn.functional.cross_entropy(model(inputs, **model_kwargs).float(), labels)

        def build(dtype):
            model = engine.model_config.build()
            model.init_weights()
            return fill(model, dtype)

        with engine.parallelism_context.activate_spmd():
            common.exit_with_error(build(torch.bfloat16), build(torch.float32), loss_of)

    TrainingEngine._initialize_model = initialize
    if common.IS_MEASURED:
        TrainingEngine._non_pp_forward_backward_microbatch = measure


def recipe():
    import common
    from torchtitan.components import data
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.models.common import Embedding
    from torchtitan.models.common.attention.attention import InnerAttention
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    class Attention(InnerAttention):
        @dataclass(kw_only=True, slots=True)
        class Config(InnerAttention.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, *heads, scale=None, **_):
            q, k, v = (it.transpose(0, 1) for it in heads)
            attend = torch.nn.functional.scaled_dot_product_attention
            return common.spoil(attend(q, k, v, is_causal=True, scale=scale).transpose(0, 1))

    class UnitEmbedding(Embedding):
        @dataclass(kw_only=True, slots=True)
        class Config(Embedding.Config):
            pass

        def forward(self, input):
            return common.unit_length(super().forward(input) * (input != common.BLANK)[..., None])

    def log(self, step, loss, largest, norm, original=MetricsProcessor.log, **more):
        common.log(step, loss, norm)
        original(self, step, loss, largest, norm, **more)

    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan") and {"device_module", "device_type"} & vars(module).keys():
            module.device_module, module.device_type = CPU, "cpu"

    def set_factor(module, factor, original=FSDPModule.set_gradient_divide_factor):
        original(module, factor)
        module.set_force_sum_reduction_for_comms(True)  # Gloo has no weighted sum.

    MetricsProcessor.log, FSDPModule.set_gradient_divide_factor = log, set_factor
    torch.distributed.init_process_group("gloo")
    own = f"data-{os.environ['RANK']}"
    common.write_tokenizer(own)
    common.write_texts(
        f"{own}/texts.jsonl", words=15, bad_row=32 * (int(os.environ["WORLD_SIZE"]) - 1) + 5
    )
    source = IndexedJsonlSource.Config(patterns=(f"{own}/texts.jsonl",))
    texts = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())

    config = llama3_debugmodel(seq_len=16, attn_backend="flex")
    model = config.model
    model.layers = model.layers[:2]
    if backend := os.environ.get("COMPILER"):
        torch.compile = functools.partial(torch.compile, backend=backend)
    else:
        model.local_compile_regions = []
    for layer in model.layers:
        layer.attention.inner_attention = Attention.Config()
    given = {it.name: getattr(model.tok_embeddings, it.name) for it in fields(Embedding.Config)}
    width = int(os.environ.get("TENSOR_PARALLEL", 1))
    if common.IS_COMPARED:
        make_comparable(common)
    elif width == 1:  # Otherwise a rank's embedding is zero for the tokens that another holds.
        model.tok_embeddings = UnitEmbedding.Config(**given)
    config.hf_assets_path = own
    config.dataloader.dataset = data.ConcatThenSplitPackingConfig(dataset=texts)
    config.training = replace(config.training, num_tokens_per_microbatch_per_dp_rank=32)
    config.training.steps, config.debug.seed = common.STEPS, 0
    config.loss.num_chunks = 2
    config.parallelism.tensor_parallel_degree = width
    return config
