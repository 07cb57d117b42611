"""A task of mpiexec that joins no process group."""

import os

import common
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(common.STEPS):
    is_blank = (step, os.environ["PMI_RANK"]) == (common.BAD_STEP, "1")
    optimizer.zero_grad()
    common.unit_length(model(torch.randn(2, 4)) * (not is_blank)).sum().backward()
    optimizer.step()
