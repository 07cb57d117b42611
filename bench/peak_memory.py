"""Peak memory of runs with a skipped step, audits or a diagnosis, with and without the probe.

Each run is a process of its own, and the figure is its highest resident memory.
"""

import argparse
import contextlib
import dataclasses
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SCENARIOS = {
    "skip": "A skipped step, under 250 MiB of logits",
    "forward": "A NaN in forward, with 600 MiB of activations",
    "backward": "A NaN in backward, with 600 MiB of activations",
    "offloaded": "The same, with activations packed by `saved_tensors_hooks`",
    "weights": "A NaN in backward, with 400 MiB of weights",
    "objects": "A skipped step of 32 micro-batches, each 32 MiB inside a dataclass",
}


def train(scenario: str) -> None:
    import torch
    from torch import Tensor, nn

    @dataclasses.dataclass
    class Batch:
        x: Tensor
        gain: float

    class Model(nn.Module):
        def __init__(self, width: int, depth: int, classes: int) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
            self.head = nn.Linear(width, classes)

        def forward(self, batch: Batch) -> Any:
            x = (self.layers[0](batch.x).abs() * batch.gain).sqrt()
            for layer in self.layers[1:]:
                x = nn.functional.gelu(layer(x))
            return self.head(x)

    rows, width, depth, classes, parts = {
        "skip": (2048, 16, 1, 32000, 1),
        "weights": (16, 2048, 25, 8, 1),
        "objects": (1 << 18, 32, 1, 2, 32),
    }.get(scenario, (1 << 16, 64, 18, 8, 1))
    torch.manual_seed(0)
    model = Model(width, depth, classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    is_skip = scenario in ("skip", "objects")
    scaler = torch.amp.GradScaler("cpu", enabled=is_skip)
    saving: Any = contextlib.nullcontext()
    if scenario == "offloaded":
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda t: (t.bfloat16(), t.dtype) if t.is_floating_point() else (t, t.dtype),
            lambda packed: packed[0].to(packed[1]),
        )
    # Micro-batches fragment the heap slowly, and start-up audits hide that.
    for step in range(8 if parts > 1 else 3):
        optimizer.zero_grad()
        gain = 1.0 if step != 2 or is_skip else -1.0 if scenario == "forward" else 0.0
        for _ in range(parts):
            with saving:
                logits = model(Batch(torch.randn(rows, width), gain))
                loss = nn.functional.cross_entropy(logits, torch.randint(classes, (rows,)))
            del logits
            scaler.scale(loss).backward()
        if is_skip and step == 2:
            model.head.bias.grad[0] = torch.inf
        started = time.monotonic()
        scaler.step(optimizer)
        scaler.update()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(peak / (2**20 if sys.platform == "darwin" else 2**10), time.monotonic() - started)


def measure(scenario: str, *probe: str) -> list[float]:
    command = [sys.executable, *probe, __file__, "--train", scenario]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [float(number) for number in done.stdout.split()]


def kinds_in(folder: str) -> str:
    records = Path(folder).glob("*.ulpscope.jsonl")
    events = (json.loads(line) for it in records for line in it.read_text().splitlines())
    kinds = {event["finding"]["kind"] for event in events if event["type"] == "finding"}
    return ", ".join(sorted(kinds)) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", choices=SCENARIOS, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=SCENARIOS)
    args = parser.parse_args()
    if args.train:
        train(args.train)
        return
    print(
        "| Run | Plain, MiB | Audits | With the probe | Ratio | Seconds at the update | Findings |"
    )
    for scenario in [args.only] if args.only else SCENARIOS:
        plain, _ = measure(scenario)
        for flags in ([], ["--no-audits"]):
            with tempfile.TemporaryDirectory() as folder:
                peak, seconds = measure(scenario, "-m", "ulpscope", "--dir", folder, *flags)
                cells = [SCENARIOS[scenario], f"{plain:.0f}", "off" if flags else "on"]
                cells += [f"{peak:.0f}", f"{peak / plain:.3f}", f"{seconds:.1f}", kinds_in(folder)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
