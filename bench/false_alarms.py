"""The warnings that healthy fine-tuning of Hub models gets on default settings.

A CPU takes far longer for these steps than the hardware that they are trained on. So the probe's
clock is slowed, and its time budget then allows the automatic profiles that a real job would get.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

from fine_tune import MODELS

SCRIPT = str(Path(__file__).with_name("fine_tune.py"))
SLOWER = 100


def train(folder: str, probe: bool, arguments: list[str]) -> None:
    with open(Path(folder, "output"), "w") as output, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        sys.stdout = output
        if probe:
            from ulpscope.core import clock

            clock.timer = lambda: time.process_time() / SLOWER
            sys.argv = ["ulpscope", "--dir", folder, SCRIPT, *arguments]
            runpy.run_module("ulpscope", run_name="__main__")
        else:
            sys.argv = [SCRIPT, *arguments]
            runpy.run_path(SCRIPT, run_name="__main__")
        sys.stdout = sys.__stdout__


def run(folder: str, probe: bool, arguments: list[str]) -> str:
    """The hash of the weights and of the random state."""
    process = multiprocessing.get_context("fork").Process(
        target=train, args=(folder, probe, arguments)
    )
    process.start()
    process.join()
    return Path(folder, "output").read_text().split()[-1]


def row(family: str, mode: str, steps: int) -> list[str]:
    arguments = [family, mode, f"--steps={steps}"]
    with tempfile.TemporaryDirectory() as folder:
        plain = run(folder, False, arguments)
        probed = run(folder, True, arguments)
        lines = next(Path(folder).glob("*.ulpscope.jsonl")).read_text().splitlines()
    events = list(map(json.loads, lines))
    profiles = [it for it in events if it["type"] == "profile"]
    findings = {it["finding"]["id"]: it["finding"] for it in events if it["type"] == "finding"}
    blamed = [
        f"{Path(line['file']).name}:{line['line']} on step {profile['step']}"
        for profile in profiles
        for it in (profile, *profile["flips"], *profile["samples"], *profile["focus"])
        for line in it.get("remedy", {}).get("lines", [])
    ]
    return [
        *(family, mode),
        ", ".join(f"{it['step']}: {it['error']:.1%} ({it['floor']:.1%})" for it in profiles),
        ", ".join(blamed) or "none",
        "; ".join(f"{it['kind']}: {it['message']}" for it in findings.values()) or "none",
        "; ".join(it["message"] for it in events if it["type"] == "profiling") or "none",
        "yes" if plain == probed else "NO",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODELS))
    parser.add_argument("--mode", choices=["autocast", "bfloat16"])
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    import transformers.modeling_utils  # noqa: F401 - once, for all the runs

    print("| Model | Mode | Step: error (floor) | Blamed | Findings | Given up | Same bits |")
    for family in args.families:
        for mode in [args.mode] if args.mode else ["autocast", "bfloat16"]:
            print(f"| {' | '.join(row(family, mode, args.steps))} |", flush=True)


if __name__ == "__main__":
    main()
