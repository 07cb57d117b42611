"""Under torchrun: series of sharded saves, in which step 6 has one file of step 3."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0


def series(name, save, *, is_sharded=False, frozen=0):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model[:frozen].requires_grad_(False)
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(it for it in model.parameters() if it.requires_grad)
    for step in range(1, 7):
        optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        if step % 3 == 0:
            save(Path("sound", name, f"step-{step}"), model, optimizer, step)
    dist.barrier()


def distributed(path, model, optimizer, step):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def staged(path, model, optimizer, step):
    """As a pipeline saves: each rank has layers of its own."""
    distributed(path, nn.ModuleDict({f"stage{dist.get_rank()}": model}), optimizer, step)


def pretrained(path, model, optimizer, step, states_step=False):
    if is_first:
        path.mkdir(parents=True)
        save_torch_state_dict(model.state_dict(), path, max_shard_size=1100)
        for shard in path.glob("*.safetensors") if states_step else ():
            save_file(load(shard.read_bytes()), shard, {"step": str(step)})
        torch.save(optimizer.state_dict(), path / "optimizer.pt")


def spoil(name, file, *, keeps_earlier=True):
    folder = shutil.copytree(Path("sound", name), Path("stale", name))
    shutil.copy(folder / "step-3" / file, folder / "step-6")
    for path in folder.glob("*/*"):
        os.utime(path, (1e9, 1e9))
    if not keeps_earlier:
        shutil.rmtree(folder / "step-3")


series("fsdp", distributed, is_sharded=True)
series("ddp", distributed)
series("stages alone", staged)
series("pretrained", pretrained)
series("stated alone", lambda *args: pretrained(*args, states_step=True))
series("frozen", pretrained, frozen=2)
series("frozen fsdp", distributed, is_sharded=True, frozen=2)
if is_first:
    spoil("fsdp", "__1_0.distcp")
    spoil("ddp", "__0_0.distcp")
    spoil("stages alone", "__1_0.distcp", keeps_earlier=False)
    spoil("pretrained", "model-00002-of-00003.safetensors")
    spoil("stated alone", "model-00002-of-00003.safetensors", keeps_earlier=False)
dist.destroy_process_group()
