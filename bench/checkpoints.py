"""The baseline: writes 1 GiB of bf16, then times eager torch on it in memory. Prints JSON."""

import json
import os
import sys
import time

import torch
from safetensors.torch import save_file

RUNS = 3


def statistics(tensor: torch.Tensor, chunk: int) -> dict[str, float]:
    """What `inspect --stats` gives, but for absmin, which is left out in torch's favour."""
    nan = inf = zeros = 0
    absmax = total = 0.0
    for part in tensor.split(chunk):
        nan += int(part.isnan().count_nonzero())
        inf += int(part.isinf().count_nonzero())
        zeros += part.numel() - int(part.count_nonzero())
        finite = part.nan_to_num(0.0, 0.0, 0.0)
        absmax = max(absmax, finite.abs().max().item())
        total += finite.sum(dtype=torch.float64).item()
    return {"nan": nan, "inf": inf, "zeros": zeros, "absmax": absmax, "sum": total}


def seconds(tensor: torch.Tensor, threads: int, chunk: int) -> tuple[float, float]:
    """By the clock, and of CPU time."""
    torch.set_num_threads(threads)
    started, used = time.perf_counter(), time.process_time()
    statistics(tensor, chunk)
    return time.perf_counter() - started, time.process_time() - used


torch.manual_seed(0)
values = (torch.randn(2**24) * 0.02).bfloat16().repeat(32)
save_file({"weight": values.view(-1, 8192)}, sys.argv[1])

cores = os.cpu_count() or 1
thread_counts = {cores, *(2**power for power in range(cores.bit_length()))}
settings = [(threads, 2**power) for threads in thread_counts for power in (16, 18, 20, 22)]
threads, chunk = min(
    settings, key=lambda it: min(seconds(values[: 2**25], *it) for _ in range(RUNS))
)
best, cpu = min(seconds(values, threads, chunk) for _ in range(RUNS))
print(
    json.dumps(
        {
            "seconds": best,
            "cpu": cpu,
            "threads": threads,
            "chunk": chunk,
            **statistics(values, chunk),
        }
    )
)
