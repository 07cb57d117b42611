"""Saves under one name and then renames, in each of the ways that scripts do."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())
Path("out").mkdir()
os.chdir("out")


def state():
    """Trains first, so that each save is of a step of its own."""
    model(torch.randn(4, 64)).square().mean().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


torch.save(state(), "step-1.pt.tmp")
os.replace("step-1.pt.tmp", "step-1.pt")

for step in (2, 3):
    torch.save(state(), "draft")
    os.replace("draft", f"step-{step}.pt")

with open("streamed.part", "wb") as file:
    torch.save(state(), file, _use_new_zipfile_serialization=False)
os.replace("streamed.part", "step-4.pt")

torch.save(state(), "step-5.tmp")
shutil.copyfile("step-5.tmp", "step-5.pt")
os.remove("step-5.tmp")

Path("tmp-checkpoint-6").mkdir()
torch.save(state()["optimizer"], "tmp-checkpoint-6/optimizer.pt")
save_file(model.state_dict(), "tmp-checkpoint-6/model.safetensors")
os.rename("tmp-checkpoint-6", "checkpoint-6")

dcp.save(state(), checkpoint_id="staging", no_dist=True)
os.rename("staging", "sharded-7")

for _ in range(3):
    torch.save(state(), "latest.tmp")
    if os.path.exists("latest.pt"):
        os.replace("latest.pt", "previous.pt")
    os.replace("latest.tmp", "latest.pt")
