"""Trains a model that is compiled in the way its argument names, and repeats one step forever."""

import sys
import time

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(32, 64), nn.GELU())
        self.head = nn.Linear(64, 16)
        self.unused = nn.Linear(16, 16)

    def forward(self, inputs):
        return self.head(self.block(inputs))


def loss_of(inputs):
    return model(inputs).square().mean()


def forward_and_backward(inputs):
    loss_of(inputs).backward()


torch.manual_seed(0)
model, batch = Net(), torch.randn(48, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
options = {"backend": "aot_eager"}
match sys.argv[1]:
    case "model":
        model = torch.compile(model, **options)
    case "model in place":
        model.compile(**options)
    case "forward":
        model.forward = torch.compile(model.forward, **options)
    case "block":
        model.block = torch.compile(model.block, **options)
    case "block in place":
        model.block.compile(**options)
    case "loss function":
        loss_of = torch.compile(loss_of, **options)
    case "training step":
        forward_and_backward = torch.compile(forward_and_backward, **options)

while True:
    optimizer.zero_grad()
    forward_and_backward(batch)
    optimizer.step()
    time.sleep(0.05)  # leaves the processor to other tests
