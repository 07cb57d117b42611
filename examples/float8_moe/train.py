"""Trains a small mixture of experts in torchao's float8, on a CPU.

    python -m ulpscope examples/float8_moe/train.py --steps 100000

Then run Check Layer on `experts`. With --no-padding the token groups break the kernels' rule,
which a CPU forgives and a GPU reports only in backward.
"""

import argparse
import dataclasses
import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
from torchao.prototype.moe_training import tensor as moe_tensor
from torchao.prototype.moe_training.config import Float8TrainingOpConfig
from torchao.quantization import quantize_

WIDTH, HIDDEN, EXPERTS, TOKENS = 64, 128, 8, 256
ALIGNMENT = 16  # of each expert's token count, for the float8 kernels

ROWWISE = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        # torchao quantizes the product only if `offs` is passed by keyword.
        hidden = torch._grouped_mm(tokens, self.up.transpose(-2, -1), offs=offsets)
        return torch._grouped_mm(F.silu(hidden), self.down.transpose(-2, -1), offs=offsets)


class Model(nn.Module):
    def __init__(self, alignment: int) -> None:
        super().__init__()
        self.alignment = alignment
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        gate, choice = self.router(x).softmax(-1).max(-1)
        places, offsets = self.sort_by_expert(choice)
        grouped = x.new_zeros(int(offsets[-1]), WIDTH).index_copy(0, places, x)
        return self.head(x + gate[:, None] * self.experts(grouped, offsets)[places])

    def sort_by_expert(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row among the padded groups, and the row at which each group ends."""
        chosen = F.one_hot(choice, EXPERTS)
        sizes = -(-chosen.sum(0) // self.alignment) * self.alignment
        offsets = sizes.cumsum(0)
        rank = (chosen.cumsum(0) * chosen).sum(1) - 1
        return (offsets - sizes)[choice] + rank, offsets.int()


def emulate_grouped_product() -> None:
    """torchao's grouped float8 kernel needs a GPU, so this stands in for it.

    Taken one expert at a time, its jagged scales are those of torchao's rowwise recipe.
    """
    mm_config = Float8Linear(1, 1, config=ROWWISE, device="meta").linear_mm_config

    def product(tokens: Tensor, weights: Tensor, offs: Tensor, config: object) -> Tensor:
        spans = itertools.pairwise([0, *offs.tolist()])
        return torch.cat(
            [
                matmul_with_hp_or_float8_args.apply(tokens[start:end], weight, mm_config, ROWWISE)
                for weight, (start, end) in zip(weights, spans, strict=True)
                if end > start
            ]
        )

    moe_tensor._quantize_then_scaled_grouped_mm = product


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--no-padding", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    emulate_grouped_product()
    model = Model(1 if options.no_padding else ALIGNMENT)
    # The router is 8 wide, which the kernels refuse, and its choices need the precision.
    convert_to_float8_training(model, config=ROWWISE, module_filter_fn=lambda _, n: n != "router")
    quantize_(model, Float8TrainingOpConfig(), filter_fn=lambda _, name: name == "experts")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # Each cluster of inputs has a linear map of its own, which suits one expert each.
    centres = 2 * torch.randn(EXPERTS, WIDTH)
    maps = torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5
    for step in range(options.steps):
        cluster = torch.randint(EXPERTS, (TOKENS,))
        noise = torch.randn(TOKENS, WIDTH)
        target = torch.einsum("ti,tio->to", noise, maps[cluster])
        loss = F.mse_loss(model(centres[cluster] + noise), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == options.steps - 1:
            print(f"step {step}: loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
