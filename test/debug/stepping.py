"""A small model with two micro-batches a step, a skipped update on step 6 and a spike on 30."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)

    def forward(self, x, step):
        hidden = self.up(x).tanh()  # up
        if step == 4:
            hidden = hidden * 2  # rare
        return x + self.down(hidden)  # down


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 1)
        self.spare = nn.Linear(4, 1)

    def forward(self, x, step):
        for block in self.blocks:
            x = block(x, step)  # block
        return self.head(x)  # head


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
for step in range(36):
    optimizer.zero_grad()
    for part in range(2):
        batch = torch.arange(12.0).reshape(3, 4) + 100 * part
        output = model(batch / 16, step)  # model
        scaler.scale(output.square().mean() * (50 if step == 30 else 1)).backward()
    if step == 6:
        model.head.weight.grad[0, 0] = torch.inf
    scaler.step(optimizer)  # update
    scaler.update()
print("weights", [parameter.sum().item().hex() for parameter in model.parameters()])
