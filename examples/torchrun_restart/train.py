"""DDP on a CPU, with a checkpoint every few steps. One rank is killed on the first attempt."""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--kill-rank", type=int, default=1)
parser.add_argument("--kill-step", type=int, default=130)
args = parser.parse_args()

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun's store outlives an attempt, and still holds the addresses of the dead ranks.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store = dist.PrefixStore(f"attempt-{attempt}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)

torch.manual_seed(0)
teacher = torch.randn(32, 8)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

first_step = 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
parallel = nn.parallel.DistributedDataParallel(model)

for step in range(first_step, args.steps):
    if (attempt, rank, step) == (0, args.kill_rank, args.kill_step):
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out

    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * world_size + rank))
    loss = F.cross_entropy(parallel(x), (x @ teacher).argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if rank == 0 and (step + 1) % args.save_every == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        draft = args.checkpoint.with_suffix(".tmp")
        torch.save(state, draft)
        draft.replace(args.checkpoint)
        print(f"step {step}: loss {loss.item():.3f}, saved", flush=True)

dist.destroy_process_group()
