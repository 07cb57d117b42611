"""Trains a small character-level transformer on the Python language reference.

In float16 it overflows, with nothing planted. Muon's updates keep their size however small the
gradient, so with no weight decay the weights keep growing, and a gated feed-forward layer grows
with their cube. The next LayerNorm hides that from the loss, until one output passes 65504.

With `--dtype bfloat16`, the fix that Ulpscope suggests, the same run trains to the end. So does
this one, if at the stop you ask What If and keep the layer that it names in float32.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

WIDTH, HEADS, DEPTH, CONTEXT, BATCH = 32, 2, 1, 16, 16
VOCABULARY = 128  # ASCII
DECAY_SHARE = 0.6  # of the steps


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(CONTEXT, device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=0.4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # a model this small runs faster on one
    prose = " ".join(" ".join(topics.values()).split())
    text = torch.tensor(list(prose.encode("ascii", "ignore")))
    model = Transformer().to(args.device)
    hidden = {p for block in model.blocks for p in block.mlp.parameters()}
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p in hidden], args.lr, weight_decay=0),
        torch.optim.Adam([p for p in model.parameters() if p not in hidden], lr=0.02),
    ]
    scaler = torch.amp.GradScaler(args.device, enabled=args.dtype == "float16")
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    args.checkpoints.mkdir(parents=True, exist_ok=True)

    for step in range(args.steps):
        for group, peak in peaks:  # level, and then down to zero
            group["lr"] = peak * min(1, (1 - step / args.steps) / DECAY_SHARE)
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        batch = text[starts + torch.arange(CONTEXT + 1)].to(args.device)
        with torch.autocast(args.device, dtype=getattr(torch, args.dtype)):
            logits = model(batch[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        model.zero_grad()
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

        if (step + 1) % 10 == 0:
            print(f"step {step}  loss {loss.item():.3f}", flush=True)
            save_file(model.state_dict(), args.checkpoints / f"step-{step + 1}.safetensors")


if __name__ == "__main__":
    main()
