"""Step time and memory of the reference model, under the probe and under the usual tools.

Each tool has a process of its own with the same model and batches. They take turns, step by step
and in rotating order, so that a noisy machine is as noisy for each.
"""

import argparse
import contextlib
import functools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

WARM_UP = 5
BASELINE, PROBE = "no tool", "Ulpscope"
OTHERS = ["detect_anomaly", "DebugUnderflowOverflow"]


@functools.cache
def speed_up_bfloat16_products() -> object:
    """Without bfloat16 instructions torch's product is 15 times slower, which would hide any tool.

    This one multiplies in float32 and rounds, as that hardware does.
    """
    import torch

    def mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        wide = torch.empty(len(left), right.shape[1])
        return torch.mm(left.float(), right.float(), out=wide).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CPU")
    return library  # the override lasts as long as this does


def build(tool: str, dtype: str, device: str, run_dir: str) -> Callable[[], float]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.debug_utils import DebugUnderflowOverflow

    torch.set_num_threads(1)
    if (dtype, device) == ("bfloat16", "cpu") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        speed_up_bfloat16_products()
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=384,
        intermediate_size=1024,
        num_attention_heads=6,
        vocab_size=2048,
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if tool == PROBE:
        import ulpscope

        ulpscope.watch(model, optimizer, dir=run_dir)
    elif tool == "DebugUnderflowOverflow":
        DebugUnderflowOverflow(model)
    torch.autograd.set_detect_anomaly(tool == "detect_anomaly")

    def step() -> float:
        tokens = torch.randint(2048, (4, 256), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return float(loss.detach())

    return step


def serve(pipe: Connection, tool: str, dtype: str, device: str, run_dir: str) -> None:
    step = build(tool, dtype, device, run_dir)
    for _ in range(WARM_UP):
        step()
    if tool == PROBE:
        from ulpscope.session import Session

        # Steady state: the seconds that audits get at start-up are spent. Later audits count.
        budget = Session._shared._training.auditing.budget
        budget._balance, budget._as_of = 0.0, time.monotonic()
    pipe.send(None)
    idle_since = time.monotonic()
    while pipe.recv():
        if tool == PROBE:
            budget._as_of += time.monotonic() - idle_since  # the others' turns earn no audits
        # CPU time leaves out other processes, and takes in every thread of this one.
        clock = time.process_time if device == "cpu" else time.perf_counter
        started = clock()
        loss = step()
        idle_since = time.monotonic()
        pipe.send((clock() - started, loss, peak_mib()))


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
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--other-steps", type=int, default=10, help="for the two slow tools")
    parser.add_argument("--memory", action="store_true", help="only the memory of a long run")
    args = parser.parse_args()
    if args.memory:
        peaks_over_a_long_run()
        return

    context = multiprocessing.get_context("spawn")
    results: dict[str, list[tuple[float, float, float]]] = {}
    with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as ending:
        pipes = {}
        for tool in (BASELINE, PROBE, *OTHERS):
            pipes[tool], theirs = context.Pipe()
            work = (theirs, tool, args.dtype, args.device, run_dir)
            process = context.Process(target=serve, args=work)
            process.start()
            ending.callback(process.join)
            ending.callback(pipes[tool].send, False)
            pipes[tool].recv()
        for step in range(args.steps):
            tools = [BASELINE, PROBE, *(OTHERS if step < args.other_steps else [])]
            for tool in tools[step % len(tools) :] + tools[: step % len(tools)]:
                pipes[tool].send(True)
                results.setdefault(tool, []).append(pipes[tool].recv())
            if (step + 1) % 10 == 0:
                print(f"{step + 1} of {args.steps} steps", file=sys.stderr, flush=True)
    report(results, args.dtype)


def report(results: dict[str, list[tuple[float, float, float]]], dtype: str) -> None:
    print(f"\n{dtype:<24}steps  s/step  ratio (95%)      same losses  peak MiB at half way, at end")
    for tool, rows in results.items():
        pairs = list(zip(rows, results[BASELINE], strict=False))
        base = statistics.mean(theirs[0] for _, theirs in pairs)
        extra = [(own[0] - theirs[0]) / base for own, theirs in pairs]
        margin = 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
        same = all(own[1] == theirs[1] for own, theirs in pairs)
        print(
            f"{tool:<24}{len(rows):>5}  {statistics.mean(row[0] for row in rows):6.3f}  "
            f"{1 + statistics.mean(extra):.3f} ± {margin:.3f}    {same!s:<11}  "
            f"{rows[len(rows) // 2][2]:.0f}, {rows[-1][2]:.0f}"
        )


if __name__ == "__main__":
    main()
