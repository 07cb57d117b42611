"""Trains until the file `stop` appears. Its weights never move, so a saved copy stays equal."""

import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from accelerate import disk_offload


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        # Strided, and longer than one range.
        self.register_buffer("table", torch.randn(1100, 1000).t())
        self.teacher = torch.nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        return self.conv(x).sum()


model = Net()
optimizer = torch.optim.SGD(model.conv.parameters(), lr=0, momentum=0.9)
torch.save({"model": model.state_dict()}, "saved.pt")
dcp.save({"conv": model.conv.state_dict()}, checkpoint_id="distributed", no_dist=True)
disk_offload(model.teacher, "offload", execution_device="cpu")
deadline = time.monotonic() + 300
while not Path("stop").exists() and time.monotonic() < deadline:
    optimizer.zero_grad()
    model(torch.ones(1, 3, 5, 5)).backward()
    optimizer.step()
    time.sleep(0.02)
