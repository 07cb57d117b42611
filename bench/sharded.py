"""What a diagnosis costs under FSDP2, at two sizes, and what the probe adds to a healthy step.

Each job is two ranks over gloo, which the parent steps by command. Arguments pick the parts to run:
small, large or healthy.
"""

import hashlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ulpscope
from ulpscope.core.budget import TimeBudget
from ulpscope.observe.memory import release_host_memory

RANKS, TOKENS, BLOCKS = 2, 64, 16
WIDTHS = {"small": 664, "large": 2100}
HEALTHY_WIDTH, WARM_UP, PAIRS = 256, 10, 50
MIB = 1 << 20


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, fault: str | None) -> Tensor:
        hidden = self.up(self.norm(x)) / float(fault != "forward")
        hidden = (hidden.square().add(1) * float(fault != "backward")).sqrt()
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, fault: str | None) -> Tensor:
        # Backward comes to an early block last, so that fault takes the longest replay.
        for index, block in enumerate(self.blocks):
            x = block(x, fault if index == 1 else None)
        return x


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def highest_during(work: Callable[[], object]) -> int:
    """Returns the most resident memory that is added while `work` runs, sampled every 5 ms."""
    release_host_memory()  # Freed memory that is still resident would hide what is added.
    samples, over = [resident("VmRSS")], threading.Event()

    def sample() -> None:
        while not over.wait(0.005):
            samples.append(resident("VmRSS"))

    thread = threading.Thread(target=sample)
    thread.start()
    work()
    over.set()
    thread.join()
    return max(samples) - samples[0]


def work(rank: int, width: int, folder: str, is_watched: bool, commands: Connection) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    model = fully_shard(
        Model([fully_shard(Block(width), mesh=mesh) for _ in range(BLOCKS)]), mesh=mesh
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    found: list[dict[str, Any]] = []
    if is_watched:
        ulpscope.watch(model, optimizer, dir=folder)
        ulpscope.on_finding(found.append)
    torch.manual_seed(rank)
    while (command := commands.recv()) != "end":
        started, result = time.process_time(), {}
        fault = command if rank == RANKS - 1 else None
        model(torch.randn(TOKENS, width), fault).square().mean().backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().isfinite():
            optimizer.step()
            optimizer.zero_grad()
        else:  # The probe sees the skip here, and looks for the origin.
            # The first search uses up the time for searches, and the second is to be measured too.
            budget = mock.patch.object(TimeBudget, "has_room", True)
            started, peak = time.process_time(), resident("VmHWM")
            with budget:
                result = {"added": highest_during(optimizer.zero_grad)}
            result["raised"] = resident("VmHWM") - peak
        commands.send({**result, "seconds": time.process_time() - started})
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for weight in model.parameters():
        digest.update(weight.to_local().detach().numpy())
    places = [
        (it["step"], it["rank"], it["phase"], it["module"], it["op"])
        for it in found
        if it.get("op")
    ]
    commands.send({"digest": digest.hexdigest(), "places": places})
    commands.recv()
    os._exit(0)


class Job:
    def __init__(self, width: int, *, is_watched: bool) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        context = multiprocessing.get_context("fork")
        self._pipes, self._ranks = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = (rank, width, self._folder.name, is_watched, theirs)
            self._pipes.append(ours)
            self._ranks.append(context.Process(target=work, args=arguments, daemon=True))
            self._ranks[-1].start()
            theirs.close()

    def send(self, command: str | None) -> None:
        for pipe in self._pipes:
            pipe.send(command)

    def receive(self) -> list[dict[str, Any]]:
        return [pipe.recv() for pipe in self._pipes]

    def ask(self, command: str | None) -> list[dict[str, Any]]:
        self.send(command)
        return self.receive()

    def step(self) -> float:
        return sum(it["seconds"] for it in self.ask(None))

    def end(self) -> list[dict[str, Any]]:
        answers = self.ask("end")
        for pipe, rank in zip(self._pipes, self._ranks, strict=True):
            pipe.send(None)
            rank.join()
        self._folder.cleanup()
        return answers


def diagnose(width: int) -> None:
    """Runs a healthy step, two that fail and are skipped, and another healthy one."""
    block = sum(it.nbytes for it in Block(width).to("meta").parameters()) / MIB
    plain, watched = Job(width, is_watched=False), Job(width, is_watched=True)
    commands = [None, "forward", "backward", None]
    for command in commands:
        plain.send(command)
        watched.send(command)
    answers = [watched.receive() for _ in commands]
    step = statistics.mean(it["seconds"] for it in [plain.receive() for _ in commands][-1])
    ended = watched.end()
    is_same = [it["digest"] for it in plain.end()] == [it["digest"] for it in ended]
    places = [place[:4] for it in ended for place in it["places"]]
    assert places == [(at, RANKS - 1, commands[at], "blocks.1") for at in (1, 2)], places
    for phase, ranks in zip(commands[1:3], answers[1:3], strict=True):
        slowest, added, raised = (
            max(it[key] for it in ranks) for key in ("seconds", "added", "raised")
        )
        print(
            f"| {block * BLOCKS:,.0f} MiB | {block:.0f} MiB | {phase} | {slowest / step:.2f} | "
            f"{added / MIB:.0f} MiB | {raised / MIB:.0f} MiB | {'yes' if is_same else 'NO'} |",
            flush=True,
        )


def healthy(width: int) -> None:
    """Steps a plain and a watched job in turn, with the order swapped for each pair."""
    plain, watched = Job(width, is_watched=False), Job(width, is_watched=True)
    ratios = []
    for pair in range(WARM_UP + PAIRS):
        seconds = {job: job.step() for job in ([plain, watched] if pair % 2 else [watched, plain])}
        ratios.append(seconds[watched] / seconds[plain])
    plain.end()
    watched.end()
    low, median, high = statistics.quantiles(ratios[WARM_UP:])
    print(f"\nA healthy step takes {median:.3f} of its CPU time (quartiles {low:.3f}, {high:.3f}).")


def main(parts: list[str]) -> None:
    print("| Weights | A block | Fault | Steps | Memory added | Peak raised | Same bits |")
    print("|--:|--:|---|--:|--:|--:|---|", flush=True)
    for size in filter(WIDTHS.__contains__, parts):
        diagnose(WIDTHS[size])
    if "healthy" in parts:
        healthy(HEALTHY_WIDTH)


if __name__ == "__main__":
    main(sys.argv[1:] or [*WIDTHS, "healthy"])
