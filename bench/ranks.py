"""What several ranks add to a step of the reference model, beside simpler ways to do it."""

import hashlib
import time
from collections.abc import Callable

import torch
from reference_model import build

from ulpscope.observe.fingerprint import fingerprints


def least_cpu_seconds(work: Callable[[], object], runs: int) -> float:
    def once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return min(once() for _ in range(runs))


def main() -> None:
    model, _, step = build()
    step_seconds = least_cpu_seconds(step, 4)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    gradients = [parameter.grad for parameter in model.parameters()]
    rows = {
        "Fingerprints of all weights": lambda: fingerprints(weights),
        "Baseline: SHA-256 of each, on the host": lambda: [
            hashlib.sha256(weight.numpy()).digest() for weight in weights.values()
        ],
        "Gradient norms before the all-reduce": lambda: torch.stack(
            torch._foreach_norm(gradients, 2, torch.float32)
        ),
        "Baseline: isfinite of each gradient": lambda: [g.isfinite().all() for g in gradients],
    }
    size = sum(weight.nbytes for weight in weights.values()) / 2**20
    print(
        f"{len(weights)} tensors, {size:.0f} MiB. A step takes {step_seconds:.2f} s of CPU time.\n"
    )
    print("| Work | ms | Of a step |\n|---|--:|--:|")
    for name, work in rows.items():
        seconds = least_cpu_seconds(work, 20)
        print(f"| {name} | {seconds * 1000:.1f} | {seconds / step_seconds:.2%} |")


if __name__ == "__main__":
    main()
