"""Trains variants of one small model, each into its own folder under argv[1]."""

import atexit
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it, which would take each fork a second.
from torch import nn

import ulpscope


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, 4)  # It is made first, and runs last.
        self.stem, self.norm = nn.Linear(8, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.head(self.norm(self.stem(x)).tanh())


def train(folder, *, steps=40, width=16, eps=None, bf16=False, data=0, lr=0.01, **options):
    torch.manual_seed(0)
    model = Net(width)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=lr, betas=(0.9, options.get("beta2", 0.999))
    )
    ulpscope.watch(model, optimizer, dir=folder, profile_at=options.get("profile_at", ()))
    first, saved = 0, folder.with_suffix(".pt")
    if options.get("resumes"):
        state = torch.load(saved)
        model.load_state_dict(state["model"])
        if options["resumes"] == "fully":
            optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    for step in range(first, steps):
        if step == 20 and eps:
            model.norm.eps = eps
        if step == 25 and options.get("saves"):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step}, saved)
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(step + data))
        optimizer.zero_grad()
        parts = x.chunk(options.get("parts", 1))
        for part in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = nn.functional.mse_loss(model(part).float(), part[:, :4] * part[:, 4:])
            (loss / len(parts)).backward()
        if limits := options.get("clips"):
            nn.utils.clip_grad_norm_(model.parameters(), limits[step >= 20])
        optimizer.step()


RUNS = [
    ("base", {}),
    ("equal", {}),
    ("eps", {"eps": 1e-2}),
    ("base-profiled", {"profile_at": [20]}),
    ("eps-profiled", {"eps": 1e-2, "profile_at": [20]}),
    ("bf16", {"bf16": True}),
    ("data", {"data": 1000}),
    ("lr", {"lr": 0.02}),
    ("beta2", {"beta2": 0.95}),
    ("accumulated", {"parts": 4}),
    ("clipped", {"clips": (0.3, 0.3)}),
    ("tightened", {"clips": (0.3, 0.05)}),
    ("wider", {"width": 32}),
    ("short", {"steps": 10}),
    ("resumed", {"saves": True, "steps": 33}),
    ("resumed", {"resumes": "fully"}),
    ("forgetful", {"saves": True, "steps": 33}),
    ("forgetful", {"resumes": "without the optimizer"}),
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    wanted = sys.argv[2:]
    for name, options in RUNS:
        if wanted and name not in wanted:
            continue
        if os.fork() == 0:
            train(Path(sys.argv[1], name), **options)
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.wait()[1] == 0, name
