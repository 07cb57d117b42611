"""One torchft replica on a CPU. It writes no checkpoint: a replica that is behind asks a peer."""

import argparse
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
import torchft
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replica", type=int, required=True)
parser.add_argument("--replicas", type=int, required=True)
parser.add_argument("--folder", type=Path, required=True)
parser.add_argument("--kill-step", type=int, required=True)
parser.add_argument("--victim", action="store_true", help="be the one that is killed")
parser.add_argument("--lossy", action="store_true", help="send joiners weights rounded to bf16")
args = parser.parse_args()

STEPS_AFTER_REJOIN = 30
STEP_SECONDS = 0.1  # stands for the work of a real model, so that a restart misses few steps

torch.manual_seed(0)
teacher = torch.randn(32, 8)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8))
adam = torch.optim.AdamW(model.parameters(), lr=2e-3)


def state_for_joiner():
    weights = model.state_dict()
    if args.lossy and manager.current_step() > 0:
        # Half the bytes, but this replica keeps the bits that the joiner never gets.
        weights = {name: weight.bfloat16() for name, weight in weights.items()}
    return {"model": weights, "optimizer": adam.state_dict()}


def load_from_peer(state):
    model.load_state_dict(state["model"])
    adam.load_state_dict(state["optimizer"])


manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=60)),
    state_dict=state_for_joiner,
    load_state_dict=load_from_peer,
    min_replica_size=1,
    replica_id=str(args.replica),
    hostname="127.0.0.1",
)
parallel = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, adam)

# Any two would make a quorum, but the story is clearer if all start together.
(args.folder / f"replica-{args.replica}.ready").touch()
while len(list(args.folder.glob("*.ready"))) < args.replicas:
    time.sleep(0.1)

# All stop together, some steps after the one that was killed is back.
last_step = None
while last_step is None or manager.current_step() < last_step:
    step = manager.current_step()
    if args.victim and step == args.kill_step:
        os.kill(os.getpid(), signal.SIGKILL)

    optimizer.zero_grad()  # asks for a quorum
    seed = step * args.replicas + args.replica
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
    loss = F.cross_entropy(parallel(x), (x @ teacher).argmax(1))
    time.sleep(STEP_SECONDS)
    loss.backward()
    optimizer.step()  # only if the step commits

    replicas = manager.num_participants()
    if step > args.kill_step and replicas == args.replicas and last_step is None:
        last_step = manager.current_step() + STEPS_AFTER_REJOIN
    if args.replica == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}, {replicas} replicas", flush=True)

manager.shutdown()
