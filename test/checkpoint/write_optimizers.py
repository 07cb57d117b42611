"""Saves a model with optimizers that hold its parameters in several ways."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

folder = Path(sys.argv[1])
model = nn.ModuleDict(
    {
        "embed": nn.Embedding(10, 4),
        "q": nn.Linear(4, 4, bias=False),
        "k": nn.Linear(4, 4, bias=False),
        "norm": nn.RMSNorm(4),
    }
)


def state_of(parameters: list) -> dict:
    optimizer = torch.optim.Adam(parameters)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer.state_dict()


def save(name: str, parameters: list) -> None:
    torch.save({"model": model.state_dict(), "optimizer": state_of(parameters)}, folder / name)


backwards = list(model.named_parameters())[::-1]
save("named.pt", [{"params": backwards[:1]}, {"params": backwards[1:]}])
save("numbered.pt", [parameter for _, parameter in backwards])
# The optimizer trains a head that was not saved, and one of its shapes is a frozen weight's.
save("foreign.pt", list(nn.Linear(4, 10).parameters()))

(folder / "bundle").mkdir()
save_file(model.state_dict(), folder / "bundle" / "model.safetensors")
state = state_of(list(model.parameters()))
state["state"][0]["exp_avg"][0, 0] = torch.nan
torch.save(state, folder / "bundle" / "optimizer.pt")
