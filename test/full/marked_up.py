"""Trains a model that has argv[1] for every name, and saves it twice.

Once there is a file "overflow", it overflows over and over.
"""

import itertools
import os
import sys
import time

import torch

name = sys.argv[1]
layer = type(name, (torch.nn.Linear,), {})(16, 16)
model = type(name, (torch.nn.Sequential,), {})()
model.add_module(name, layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=1.0)

for step in itertools.count():
    # On odd steps only, so that the loss scale lasts and the layer can still be checked.
    overflows = step % 2 and os.path.exists("overflow")
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(16, 16) * (1e6 if overflows else 1)).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update(1.0)
    if step < 2:
        spoiled = {f"{name}.running_var": torch.tensor([torch.nan])} if step else {}
        torch.save({**model.state_dict(), **spoiled, f"{name} note": name}, f"{name} {step}.pt")
    time.sleep(0.5)
