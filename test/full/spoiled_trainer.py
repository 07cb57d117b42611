"""Saves a model with tied weights, goes NaN, and trains on until a file named `stop` appears."""

import time
from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import nn

model = nn.Sequential(nn.Embedding(32, 16), nn.LayerNorm(16), nn.Linear(16, 32))
model[2].weight = model[0].weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.arange(32)

step = 0
while not Path("stop").exists():
    loss = nn.functional.cross_entropy(model(tokens), tokens)
    optimizer.zero_grad()
    (loss * (float("nan") if step == 3 else 1)).backward()
    optimizer.step()
    if step == 2:
        save_model(model, "before-nan.safetensors")
    step += 1
    time.sleep(0.05)
