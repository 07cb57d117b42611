"""Step time and memory of a model, under the probe and under the usual tools.

Each tool has a process of its own, with the same model and batches. A second process with no tool
shows how far apart two equal runs come out.

On a CPU they all take each step at once, on one core, and their CPU time is compared. So whatever
slows the machine slows each alike. On a GPU they take turns, in rotating order, and a turn is
several steps with no sync between them: a tool pays for every wait that it adds.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

WARM_UP = 5
STEPS_IN_A_GPU_TURN = 10
BASELINE, CONTROL, PROBE = "no tool", "no tool, again", "Ulpscope"
MODELS = ["reference", "host-bound", "many-modules", "1b"]
OTHERS = ["detect_anomaly", "DebugUnderflowOverflow"]


class Turn(NamedTuple):
    seconds_per_step: float
    loss: float
    peak_mib: float


def serve(pipe: Connection, tool: str, args: argparse.Namespace, run_dir: str) -> None:
    if tool == PROBE:
        import ulpscope
        from ulpscope.options import Options
        from ulpscope.precision import schedule
        from ulpscope.session import Session

        if not args.start_up:
            schedule._UP_FRONT_SECONDS = 0.0  # as for the audits below
        if not args.watch:  # as `python -m ulpscope` starts it
            Session.shared(Options(dir=run_dir))

    import torch
    from reference_model import build
    from transformers.debug_utils import DebugUnderflowOverflow

    on_cpu = args.device == "cpu"
    # A trainer has threads: the GPU driver's, or by default torch's own. Until a process starts
    # one, glibc's allocator takes no locks, and the probe's thread would be charged for them.
    if not args.single_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    model, optimizer, step = build(args.model, args.dtype, args.device)
    if tool == PROBE and args.watch:
        ulpscope.watch(model, optimizer, dir=run_dir)
    elif tool == "DebugUnderflowOverflow":
        DebugUnderflowOverflow(model)
    torch.autograd.set_detect_anomaly(tool == "detect_anomaly")

    def rest() -> None:
        """Leaves the GPU's memory to the others."""
        optimizer.zero_grad()
        if args.model != "reference":
            torch.cuda.empty_cache()

    for _ in range(args.start_up or WARM_UP):
        step()
    rest()
    idle = 0.0
    if tool == PROBE:
        from ulpscope.core import clock as clocks

        if not args.start_up:  # The seconds that audits and traces get at start-up are spent.
            context = Session._shared._probe.context
            context.audits._balance, context.tracing._budget = 0.0, None
        clocks.timer = lambda: time.perf_counter() - idle  # The others' turns earn no audits.
    if on_cpu and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pipe.send(None)

    # CPU time leaves out other processes, and takes in every thread of this one.
    clock = time.process_time if on_cpu else time.perf_counter
    idle_since = time.monotonic()
    while steps := pipe.recv():
        idle += time.monotonic() - idle_since
        started = clock()
        loss = [step() for _ in range(steps)][-1].item()
        seconds = clock() - started
        idle_since = time.monotonic()
        peak = peak_mib() if on_cpu else torch.cuda.max_memory_allocated() / 2**20
        rest()
        pipe.send(Turn(seconds / steps, loss, peak))


@contextlib.contextmanager
def trainers(tools: list[str], args: argparse.Namespace) -> Iterator[dict[str, Connection]]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as ending:
        pipes = {}
        for tool in tools:
            pipes[tool], theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, tool, args, run_dir))
            process.start()
            theirs.close()
            ending.callback(process.join)
            ending.callback(pipes[tool].send, 0)
            pipes[tool].recv()
        yield pipes


def rotated(tools: list[str], by: int) -> list[str]:
    return tools[by % len(tools) :] + tools[: by % len(tools)]


def compare(
    tools: list[str], steps: int, args: argparse.Namespace, repeat: int = 0
) -> dict[str, float]:
    """Prints a row for each tool, and returns each one's mean seconds for a step."""
    tools = [BASELINE, *tools]
    at_once = args.device == "cpu"
    stride = 1 if at_once else min(STEPS_IN_A_GPU_TURN, steps // 2)
    turns: dict[str, list[Turn]] = {tool: [] for tool in tools}
    # The process that starts first can be 3% slower, so they take turns in that too.
    with trainers(rotated(tools, repeat - 1), args) as pipes:
        for turn in range(steps // stride):
            order = rotated(tools, turn)
            for group in [order] if at_once else [[tool] for tool in order]:
                for tool in group:
                    pipes[tool].send(stride)
                for tool in group:
                    turns[tool].append(pipes[tool].recv())
            if sys.stderr.isatty():
                print(f"{(turn + 1) * stride} of {steps} steps", end="\r", file=sys.stderr)
    for tool in tools:
        print(f"{tool:<24}{steps:>5}  {row(turns[tool], turns[BASELINE])}", flush=True)
    return {tool: statistics.mean(it.seconds_per_step for it in turns[tool]) for tool in tools}


def row(own: list[Turn], baseline: list[Turn]) -> str:
    pairs = list(zip(own, baseline, strict=True))
    base = statistics.mean(turn.seconds_per_step for turn in baseline)
    extra = [(a.seconds_per_step - b.seconds_per_step) / base for a, b in pairs]
    ratio, margin = 1 + statistics.mean(extra), 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
    same = all(a.loss == b.loss for a, b in pairs)
    peaks = f"{own[len(own) // 2].peak_mib:.0f}, {own[-1].peak_mib:.0f}"
    return f"{base * ratio:6.4f}  {ratio:.3f} ± {margin:.3f}    {same!s:<11}  {peaks}"


def peaks_over_a_long_run() -> None:
    """Of a tiny model, so that anything that the probe kept for each step would show."""
    import torch

    import ulpscope

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with tempfile.TemporaryDirectory() as run_dir:
        ulpscope.watch(model, optimizer, dir=run_dir)
        for step in range(1, 60_001):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            if step % 20_000 == 0:
                print(f"peak after {step:,} steps: {peak_mib():.0f} MiB", flush=True)


def peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="reference")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=1, help="each with new processes")
    parser.add_argument("--start-up", type=int, help="steps to run first, with default budgets")
    parser.add_argument("--other-steps", type=int, default=10, help="for the two slow tools")
    parser.add_argument("--watch", action="store_true", help="start by a call after the imports")
    parser.add_argument("--no-control", action="store_true", help="spares its time and memory")
    parser.add_argument("--single-thread", action="store_true", help="start no idle thread")
    parser.add_argument("--memory", action="store_true", help="only the memory of a long run")
    args = parser.parse_args()
    if args.memory:
        peaks_over_a_long_run()
        return
    print(f"{args.dtype:<24}steps  s/step  ratio (95%)      same losses  peak MiB half way, at end")
    tools = [PROBE] if args.no_control else [CONTROL, PROBE]
    runs = [compare(tools, args.steps, args, repeat) for repeat in range(args.repeats)]
    # Equal processes differ by their memory's layout, which the interval of one run leaves out.
    for tool in tools if args.repeats > 1 else []:
        ratios = [run[tool] / run[BASELINE] for run in runs]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{tool:<24}mean of {len(runs)} runs {statistics.mean(ratios):.3f} ({spread})")
    for tool in OTHERS if args.other_steps else []:
        compare([tool], args.other_steps, args)


if __name__ == "__main__":
    main()
