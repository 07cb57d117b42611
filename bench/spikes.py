"""Explains a bad batch in a fine-tuning of pythia-14m: the time, the peak memory and the bits."""

import hashlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, SPIKE = 48, 42


def train() -> None:
    import torch
    from fine_tune import speed_up_bfloat16
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _kernels = speed_up_bfloat16()
    torch.manual_seed(0)
    name, docs = "EleutherAI/pythia-14m", Path(__file__).parents[1] / "LICENSE"
    text = torch.tensor(AutoTokenizer.from_pretrained(name)(docs.read_text()).input_ids)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-4), []
    for step in range(STEPS):
        tokens = text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)]
        if step == SPIKE:
            tokens[[2, 5]] = torch.randint(50_000, (2, 32))
        started = time.process_time()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - started)
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([seconds[SPIKE] / statistics.median(seconds), peak, digest.hexdigest()]))


def run(*probe: str) -> list:
    command = [sys.executable, *probe, __file__, "train"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


if sys.argv[1:] == ["train"]:
    train()
else:
    with tempfile.TemporaryDirectory() as folder:
        plain, probed = run(), run("-m", "ulpscope", "--dir", folder)
    print(f"The spike's step took {probed[0]:.1f} step times.")
    print(f"Peak memory: {probed[1] / plain[1]:.3f} of the plain run's.")
    print(f"Same bits: {plain[2] == probed[2]}")
