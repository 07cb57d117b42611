"""The reference model under bench/debugger.mjs: sound steps, and then steps that overflow."""

import json
import sys
import time

import torch
from reference_model import build

SOUND_STEPS, FAULTS = map(int, sys.argv[1:])

model, optimizer, step = build()
for number in range(SOUND_STEPS):
    started = time.process_time()
    step()
    print(json.dumps({"step": number, "seconds": time.process_time() - started}), flush=True)

layer = model.model.layers[2].mlp.down_proj
marks: dict[str, float] = {}


def note_overflow(*_: object) -> None:
    marks.setdefault("overflowed", time.time())  # a replay comes here too


def update(step: object = optimizer.step) -> None:
    print(json.dumps({**marks, "backwardEnded": time.time()}), flush=True)
    started = time.process_time()
    step()  # skipped by the editor, so all of this is the probe's
    print(json.dumps({"probeSeconds": time.process_time() - started}), flush=True)


layer.register_forward_hook(note_overflow)
optimizer.step = update
with torch.no_grad():
    model.model.layers[2].mlp.up_proj.weight.mul_(1e20)
    layer.weight.mul_(1e22)
for _ in range(FAULTS):
    marks.clear()
    step()
