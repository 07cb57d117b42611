"""The models that the probe's benchmarks train."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import LlamaConfig, LlamaForCausalLM


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    mlp: int
    heads: int
    vocabulary: int
    batch: tuple[int, int]


SIZES = {
    "reference": Size(4, 384, 1024, 6, 2048, (4, 256)),
    "10x": Size(12, 768, 2048, 12, 4096, (4, 256)),
    # The reference model leaves a GPU idle. This one, of 1.2 billion parameters, keeps it busy.
    "1b": Size(22, 2048, 5632, 16, 32000, (8, 2048)),
    # Its step is all host time, as a step is on a GPU that waits for its kernels to be launched.
    "host-bound": Size(32, 16, 32, 2, 64, (1, 8)),
    # The same, with 20,012 modules.
    "many-modules": Size(1539, 16, 32, 2, 64, (1, 8)),
}


@functools.cache
def speed_up_bfloat16_products() -> object:
    """Without bfloat16 instructions torch's product is 15 times slower, which would hide any tool.

    This one multiplies in float32 and rounds, as that hardware does.
    """

    def mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        wide = torch.empty(len(left), right.shape[1])
        return torch.mm(left.float(), right.float(), out=wide).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CPU")
    return library  # the override lasts as long as this does


def build(
    size: str = "reference", dtype: str = "bfloat16", device: str = "cpu"
) -> tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], torch.Tensor]]:
    """The model, its optimizer, and a step that returns the loss without waiting for it."""
    torch.set_num_threads(1)
    if (dtype, device) == ("bfloat16", "cpu") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        speed_up_bfloat16_products()
    torch.manual_seed(0)
    shape = SIZES[size]
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        vocab_size=shape.vocabulary,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> torch.Tensor:
        tokens = torch.randint(shape.vocabulary, shape.batch, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        if size == "host-bound":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach()

    return model, optimizer, step
