"""100,000 steps of a tiny model. Every 10,000th batch breaks it, each time in another layer."""

import json
import resource
from pathlib import Path

import torch

STEPS, EVERY = 100_000, 10_000


class Divider(torch.nn.Linear):
    def forward(self, x, divisor):
        return super().forward(x) / divisor


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(Divider(4, 4) for _ in range(STEPS // EVERY))

    def forward(self, x, step):
        return self.parts[step // EVERY](x, float(step % EVERY != EVERY // 2))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=16.0, growth_interval=EVERY)
peaks = []
for step in range(STEPS):
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(2, 4), step).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    if (step + 1) % EVERY == 0:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
Path("peaks.json").write_text(json.dumps(peaks))
