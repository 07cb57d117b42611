"""The reference model under bench/debugger.mjs: sound steps, and then steps that fail."""

import json
import sys
import time

import torch
from reference_model import build

SOUND_STEPS, FAULTS, *THREADS = map(int, sys.argv[1:])

model, optimizer, step = build()
for number in range(SOUND_STEPS):
    started = time.process_time()
    step()
    print(json.dumps({"step": number, "seconds": time.process_time() - started}), flush=True)

mlp = model.model.layers[2].mlp
marks: dict[str, float] = {}


def note_fault(*_: object) -> None:
    marks.setdefault("failed", time.time())  # a replay comes here too


def root_of_positives(x: torch.Tensor) -> torch.Tensor:
    """Finite, but its slope at zero is not."""
    root = (x * (x > 0)).sqrt()
    root.register_hook(note_fault)
    return root


def update(step: object = optimizer.step) -> None:
    print(json.dumps({**marks, "backwardEnded": time.time()}), flush=True)
    step()


def fail() -> None:
    for threads in THREADS:
        torch.set_num_threads(threads)
        for _ in range(FAULTS):
            marks.clear()
            step()


optimizer.step = update
mlp.act_fn.forward = root_of_positives
fail()

del mlp.act_fn.forward
mlp.down_proj.register_forward_hook(note_fault)
with torch.no_grad():
    mlp.up_proj.weight.mul_(1e20)
    mlp.down_proj.weight.mul_(1e22)
fail()
