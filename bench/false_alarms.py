"""The warnings that healthy fine-tuning of Hub models gets on default settings.

A CPU takes far longer for these steps than the hardware that they are trained on. So the probe's
clock is slowed, and its time budget then allows the automatic profiles that a real job would get.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SCRIPT = str(Path(__file__).with_name("fine_tune.py"))
SLOWER = 100
FAMILIES = ["neox", "gpt2", "bert", "albert", "t5", "dinov2", "resnet", "wav2vec2"]


def train(folder: str, arguments: list[str]) -> None:
    from ulpscope.core import clock

    clock.timer = lambda: time.process_time() / SLOWER
    sys.argv = ["ulpscope", "--dir", folder, SCRIPT, *arguments]
    runpy.run_module("ulpscope", run_name="__main__")


def run(folder: str, probe: bool, arguments: list[str]) -> list[str]:
    """The peak memory, and the hash of the weights and of the random state."""
    program = [__file__, "--train", folder] if probe else [SCRIPT]
    done = subprocess.run([sys.executable, *program, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.split()[-2:]


def described(profile: dict[str, Any]) -> str:
    """A profile that did not repeat the live step can blame nothing, so it proves nothing here."""
    figures = f"{profile['step']}: {profile['error']:.1%} ({profile['floor']:.1%})"
    return figures if profile["faithful"] else f"{figures} NOT REPEATED"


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
        ", ".join(map(described, profiles)),
        ", ".join(blamed) or "none",
        "; ".join(f"{it['kind']}: {it['message']}" for it in findings.values()) or "none",
        "; ".join(it["message"] for it in events if it["type"] == "profiling") or "none",
        "yes" if plain[1] == probed[1] else "NO",
        f"{int(probed[0]) / int(plain[0]):.3f}",
    ]


def main() -> None:
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], sys.argv[3:])
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--mode", choices=["autocast", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print(
        "| Model | Mode | Step: error (floor) | Blamed | Findings | Given up | Same bits | Peak |"
    )
    for family in args.families:
        for mode in [args.mode] if args.mode else ["autocast", "bfloat16"]:
            print(f"| {' | '.join(row(family, mode, args.steps))} |", flush=True)


if __name__ == "__main__":
    main()
