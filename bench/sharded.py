"""What a diagnosis costs in a model that spans ranks, and what the probe adds to a healthy step.

Each job is two ranks over gloo, which the parent steps by command. All jobs take each step at once,
on one core, and their CPU time is compared, so whatever slows the machine slows each alike. A
second job with no tool shows how far apart two equal runs come out.
"""

import argparse
import ctypes
import hashlib
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # once, and not in each rank
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import ulpscope
from ulpscope.core import clock
from ulpscope.core.budget import TimeBudget
from ulpscope.observe.memory import release_host_memory
from ulpscope.observe.shards import local_shard
from ulpscope.precision import schedule
from ulpscope.session import Session
from ulpscope.spikes import track

RANKS, TOKENS, BLOCKS = 2, 64, 16
WIDTHS = {"small": 664, "large": 2100}
MIB = 1 << 20


@dataclass(frozen=True)
class Setup:
    width: int
    is_tensor_parallel: bool  # in place of FSDP2
    has_kernel: bool
    backend: str | None  # that compiles each block


class Tanh(torch.autograd.Function):
    """A kernel that torch cannot see."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.empty_like(x)
        np.tanh(x.detach().numpy(), out=result.numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * (1 - ctx.saved_tensors[0].square())


class Block(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width, self.has_kernel = setup.width, setup.has_kernel
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, fault: str | None) -> Tensor:
        hidden = self.up(self.norm(x))
        hidden = (Tanh.apply(hidden) if self.has_kernel else hidden) / float(fault != "forward")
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


class Activations(TorchDispatchMode):
    """Adds up the bytes of the tensors that a forward pass makes."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.bytes += sum(it.nbytes for it in (result if type(result) is tuple else [result]))
        return result


def block_bytes(setup: Setup) -> tuple[int, int]:
    """Returns the size of the weights and of the activations that one block has on a rank."""
    torch.set_num_threads(1)  # Threads that a product starts would not survive the fork.
    width = setup.width
    block, tokens = Block(setup), torch.ones(TOKENS, width)
    if setup.is_tensor_parallel:
        hidden = 4 * width // RANKS
        block.up, block.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    with Activations() as activations:
        block(tokens, None)
    return sum(it.nbytes for it in block.parameters()), activations.bytes


class HeapTotals(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


LIBC = ctypes.CDLL(None)
LIBC.mallinfo2.restype = HeapTotals


def allocated() -> int:
    """Returns the bytes that malloc has handed out, which include those of all tensors."""
    totals = LIBC.mallinfo2().values
    return int(totals[4] + totals[7])  # in mappings of their own, and in the heap


def polling_seconds() -> float:
    """Returns the CPU time of the probe's threads, which wake by the clock."""
    threads = [it for it in threading.enumerate() if it is not threading.main_thread()]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(it.ident or 0)) for it in threads)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def highest_during(work: Callable[[], object]) -> dict[str, float]:
    """Returns the most memory that `work` adds, sampled every 5 ms, and the sampler's CPU time."""
    release_host_memory()  # Freed memory that is still resident would hide what is added.
    first, over = {"allocated": allocated(), "resident": resident("VmRSS")}, threading.Event()
    highest, sampling = dict(first), []

    def sample() -> None:
        while not over.wait(0.005):
            highest["allocated"] = max(highest["allocated"], allocated())
            highest["resident"] = max(highest["resident"], resident("VmRSS"))
        sampling.append(time.thread_time())

    thread = threading.Thread(target=sample)
    thread.start()
    work()
    over.set()
    thread.join()
    return {"sampling": sampling[0], **{key: highest[key] - first[key] for key in first}}


def end_start_up() -> None:
    """Spends the seconds that the probe's checks get at the start of a run."""
    probe = Session._shared._probe
    probe.context.audits._balance, probe.context.tracing._budget = 0.0, None
    probe.ranks.replicas._budget._balance = 0.0


def spread_model(setup: Setup) -> nn.Module:
    mesh, blocks = init_device_mesh("cpu", (RANKS,)), [Block(setup) for _ in range(BLOCKS)]
    for block in blocks:
        if setup.backend:
            block.compile(backend=setup.backend, fullgraph=True)
        if setup.is_tensor_parallel:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        else:
            fully_shard(block, mesh=mesh)
    return Model(blocks) if setup.is_tensor_parallel else fully_shard(Model(blocks), mesh=mesh)


def work(rank: int, setup: Setup, folder: str, is_watched: bool, commands: Connection) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = spread_model(setup)
    # Clipping takes no mix of plain and distributed tensors.
    clipped = [it for it in model.parameters() if hasattr(it, "placements")]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    found: list[dict[str, Any]] = []
    if is_watched:
        schedule._UP_FRONT_SECONDS = track._UP_FRONT_SECONDS = 0.0
        clock.timer = time.process_time  # Waiting for the shared core earns no audits.
        ulpscope.watch(model, optimizer, dir=folder)
        ulpscope.on_finding(found.append)
    torch.manual_seed(0 if setup.is_tensor_parallel else rank)
    while (command := commands.recv()) != "end":
        if command == "warm" and is_watched:
            end_start_up()
        started, result = time.process_time(), {}
        polled, began = polling_seconds(), time.monotonic()
        fault = command if rank == RANKS - 1 else None
        model(torch.randn(TOKENS, setup.width), fault).square().mean().backward()
        if torch.nn.utils.clip_grad_norm_(clipped, 1.0).full_tensor().isfinite():
            optimizer.step()
            optimizer.zero_grad()
        else:  # The probe sees the skip here, and looks for the origin.
            # The first search uses up the time for searches, and the second is to be measured too.
            budget = mock.patch.object(TimeBudget, "has_room", True)
            started, peak = time.process_time(), resident("VmHWM")
            with budget:
                result = highest_during(optimizer.zero_grad)
            result["raised"] = resident("VmHWM") - peak
        seconds = time.process_time() - started - result.get("sampling", 0)
        # With a core to itself the step would be over sooner, and be polled that much less often.
        share = min(seconds / (time.monotonic() - began), 1)
        extra = (polling_seconds() - polled) * (1 - share)
        commands.send({**result, "seconds": seconds, "alone": seconds - extra})
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for weight in model.parameters():
        digest.update(local_shard(weight).detach().numpy())
    places = [
        (it["step"], it["rank"], it["phase"], it["module"], it["op"])
        for it in found
        if it.get("op")
    ]
    commands.send({"digest": digest.hexdigest(), "places": places})
    commands.recv()
    os._exit(0)


class Job:
    def __init__(self, setup: Setup, *, is_watched: bool) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        context = multiprocessing.get_context("fork")
        self._pipes, self._ranks = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = (rank, setup, self._folder.name, is_watched, theirs)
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

    def end(self) -> list[dict[str, Any]]:
        answers = self.ask("end")
        for pipe, rank in zip(self._pipes, self._ranks, strict=True):
            pipe.send(None)
            rank.join()
        self._folder.cleanup()
        return answers


def together(jobs: list[Job], command: str | None) -> list[list[dict[str, Any]]]:
    for job in jobs:
        job.send(command)
    return [job.receive() for job in jobs]


def ratio(own: list[float], baseline: list[float]) -> str:
    """Returns the ratio of the means, with the 95% interval of the paired differences."""
    extra = [(a - b) / statistics.mean(baseline) for a, b in zip(own, baseline, strict=True)]
    margin = 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
    return f"{1 + statistics.mean(extra):.3f} ± {margin:.3f}"


def healthy(jobs: list[Job], steps: int) -> float:
    together(jobs, "warm")
    turns = [together(jobs, None) for _ in range(steps)]
    watched, plain, *control = (
        [sum(rank["alone"] for rank in turn[at]) for turn in turns] for at in range(len(jobs))
    )
    as_run = [sum(rank["seconds"] for rank in turn[0]) for turn in turns]
    again = "".join(f" (no tool, again: {ratio(it, plain)})" for it in control)
    print(f"A healthy step: {ratio(watched, plain)} in {steps} pairs{again}")
    print(f"With the polls made while it waited for the core: {ratio(as_run, plain)}", flush=True)
    return sum(watched) / sum(plain)


def diagnose(jobs: list[Job], first_step: int, block: float) -> None:
    """Runs two steps that fail and are skipped, and then a healthy one."""
    phases = ["forward", "backward"]
    failed = [together(jobs, phase)[0] for phase in phases]
    step = statistics.mean(it["seconds"] for it in together(jobs, None)[1])
    ended, baseline = (job.end() for job in jobs)
    is_same = [it["digest"] for it in ended] == [it["digest"] for it in baseline]
    places = [place[:4] for it in ended for place in it["places"]]
    expected = enumerate(phases, first_step)
    assert places == [(at, RANKS - 1, phase, "blocks.1") for at, phase in expected], places
    print(f"A step takes {step:.2f} s. Same bits: {is_same}")
    print("Fault     steps  block MiB  allocated   resident  peak raised")
    for phase, ranks in zip(phases, failed, strict=True):
        seconds = max(it["alone"] for it in ranks)
        added = (max(it[key] for it in ranks) / MIB for key in ("allocated", "resident", "raised"))
        figures = "".join(f"{it:11.1f}" for it in (block, *added))
        print(f"{phase:<9}{seconds / step:6.2f}{figures}", flush=True)


def started(setup: Setup, count: int, first: int) -> list[Job]:
    """Returns a watched job and then plain ones. Which starts first can change its speed by 3%."""
    order = [(first + it) % count for it in range(count)]
    jobs = {at: Job(setup, is_watched=at == 0) for at in order}
    together(list(jobs.values()), None)
    return [jobs[at] for at in range(count)]


def measure(setup: Setup, steps: int, repeats: int, *, has_control: bool) -> None:
    weights, activations = (it / MIB for it in block_bytes(setup))
    print(f"\n{weights * BLOCKS:,.0f} MiB of weights")
    print(f"A block: {weights:.1f} MiB of weights, {activations:.1f} of activations", flush=True)
    jobs: list[Job] = []
    ratios = []
    for repeat in range(repeats):
        for job in jobs:
            job.end()
        jobs = started(setup, 2 + has_control, first=repeat)
        ratios += [healthy(jobs, steps)] if steps else []
    if len(ratios) > 1:
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"Mean of {repeats} runs: {statistics.mean(ratios):.3f} ({spread})")
    # A compiled block takes its fault as a string, and would compile again for it.
    for job in jobs[0 if setup.backend else 2 :]:
        job.end()
    if not setup.backend:
        diagnose(jobs[:2], steps + 2 if steps else 1, weights + activations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=list(WIDTHS), help="only this one")
    parser.add_argument("--steps", type=int, default=30, help="healthy ones to compare, or 0")
    parser.add_argument("--repeats", type=int, default=1, help="of those, each with new jobs")
    parser.add_argument("--no-control", action="store_true", help="spares its time and memory")
    parser.add_argument("--tensor-parallel", action="store_true", help="in place of FSDP2")
    parser.add_argument("--kernel", action="store_true", help="puts a custom one in each block")
    parser.add_argument("--compile", metavar="BACKEND", help="measures only healthy steps")
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for size in [args.size] if args.size else WIDTHS:
        setup = Setup(WIDTHS[size], args.tensor_parallel, args.kernel, args.compile)
        measure(setup, args.steps, args.repeats, has_control=not args.no_control)


if __name__ == "__main__":
    main()
