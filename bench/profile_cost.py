"""The time and the peak memory of a precision profile that was asked for.

Each run is a process of its own. On a CPU, times are the processor's, so that other jobs do not
count. On a GPU they are the clock's, and the memory is what torch has allocated there.
"""

import argparse
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# The first steps are slower, as the heap grows. They would make a profile look cheaper.
STEPS, PROFILED = 6, 3


def train(size: str, device: str) -> None:
    import torch
    from reference_model import build

    model, _, step = build(size, device=device)
    clock = time.process_time if device == "cpu" else time.perf_counter
    seconds = []
    for _ in range(STEPS):
        started = clock()
        step().item()
        seconds.append(clock() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    for tensor in model.parameters():
        digest.update(tensor.detach().cpu().numpy().data)
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    if device == "cuda":
        mebibytes = torch.cuda.max_memory_allocated() / 2**20
    count = sum(it.numel() for it in model.parameters())
    facts = {"seconds": seconds, "peak": mebibytes, "hash": digest.hexdigest(), "count": count}
    print(json.dumps(facts))


def measure(size: str, device: str, *probe: str) -> Any:
    command = [sys.executable, *probe, __file__, "--train", size, "--device", device]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("sizes", nargs="*", default=["reference", "10x"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.train:
        train(args.train, args.device)
        return
    print(
        "| Model | Parameters | Step, s | Profile, steps | Peak, MiB | Ratio | Same bits | Error |"
    )
    for size in args.sizes * args.repeats:
        plain = measure(size, args.device)
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--dir", folder, "--no-audits", f"--profile-at={PROFILED}"]
            probed = measure(size, args.device, "-m", "ulpscope", *flags)
            lines = next(Path(folder).glob("*.ulpscope.jsonl")).read_text().splitlines()
        profile = next(it for it in map(json.loads, lines) if it["type"] == "profile")
        step = statistics.median(plain["seconds"][PROFILED:])
        # The steps after a profile count too, since they take back the pages that it freed.
        cost = sum(probed["seconds"][PROFILED:]) / step - (STEPS - PROFILED)
        cells = [
            *(size, f"{plain['count'] / 1e6:.0f}M", f"{step:.3g}"),
            *(f"{cost:.1f}", f"{plain['peak']:.0f}"),
            f"{probed['peak'] / plain['peak']:.3f}",
            "yes" if plain["hash"] == probed["hash"] else "NO",
            f"{profile['error']:.2%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
