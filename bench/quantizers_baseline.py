"""Writes the benchmark's files, then times the same checks in eager torch, on data in memory."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from ulpscope.observe.capture import Capture
from ulpscope.observe.optimizers import Optimizers


def check(x, rowwise, rows):
    """SQNR, worst error, underflow and saturation, in chunks of `rows` rows."""
    chunks = x.split(rows)
    if not rowwise:
        scale = 448 / max(chunk.abs().max().item() for chunk in chunks)
    signal = noise = worst = flushed = saturated = 0
    for chunk in chunks:
        values = chunk.float()
        if rowwise:
            scale = (448 / values.abs().amax(1, keepdim=True)).log2().floor().exp2()
        scaled = values * scale
        codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        error = (codes / scale - values).flatten()
        signal += values.flatten().dot(values.flatten()).item()
        noise += error.dot(error).item()
        worst = max(worst, error.abs().max().item())
        flushed += (values.count_nonzero() - codes.count_nonzero()).item()
        saturated += (scaled.abs() > 464).count_nonzero().item()
    return 10 * torch.tensor(signal / noise).log10().item(), worst, flushed, saturated


def timed(x, rowwise, threads, rows):
    torch.set_num_threads(threads)
    started = time.perf_counter()
    sqnr = check(x, rowwise, rows)[0]
    return {"seconds": time.perf_counter() - started, "sqnrDb": sqnr, "threads": threads}


def fastest(x, rowwise):
    cores = os.cpu_count() or 1
    settings = [(n, rows) for n in {1, min(4, cores), cores} for rows in (8, 16, 32, 64, 128)]
    best = min(settings * 2, key=lambda it: timed(x[:4096], rowwise, *it)["seconds"])
    return min((timed(x, rowwise, *best) for _ in range(2)), key=lambda it: it["seconds"])


def write_layer(path):
    layer = torch.nn.Linear(4096, 4096, bias=False).requires_grad_(False)
    x = torch.randn(2048, 4096)
    output = torch.randn(2048, 4096, requires_grad=True) * 1
    capture = Capture(layer)
    capture.enter(layer, (x,))
    capture.leave(layer, {}, output)
    output.backward(torch.randn(2048, 4096))
    history = [{"step": 0, "amax": {"input": 5, "weight": 0.02, "output.grad": 5}}]
    path.write_bytes(capture.to_bytes(1, Optimizers(), None, {"module": "", "history": history}))


def main(folder):
    torch.manual_seed(0)
    weight = (torch.randn(4096, 4096) * torch.randn(4096, 1).exp() * 0.02).bfloat16()
    large = weight.repeat(32, 1)
    save_file({"w": weight}, folder / "weight.safetensors")
    save_file({"w": large}, folder / "large.safetensors")
    write_layer(folder / "layer.safetensors")
    with open(folder / "large.safetensors", "r+b") as file:
        os.fsync(file.fileno())  # or the system writes it out during somebody's timing
    print(json.dumps({"tensorwise": fastest(large, False), "rowwise": fastest(large, True)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
