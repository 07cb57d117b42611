"""Trains until the file named by its argument exists."""

import sys
import time
from pathlib import Path

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while not Path(sys.argv[1]).exists():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.02)  # leaves the processor to other tests
print("told to finish")
