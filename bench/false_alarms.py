"""What the profiler blames in healthy fine-tuning of Hub models, and whether it changes a bit.

A warning needs two profiles that blame a line. This counts a line that even one profile blames.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

from fine_tune import MODELS

SCRIPT = str(Path(__file__).with_name("fine_tune.py"))


def train(folder: str, probe: list[str], arguments: list[str]) -> None:
    with open(Path(folder, "output"), "w") as output, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        sys.stdout = output
        if probe:
            sys.argv = ["ulpscope", "--dir", folder, *probe, SCRIPT, *arguments]
            runpy.run_module("ulpscope", run_name="__main__")
        else:
            sys.argv = [SCRIPT, *arguments]
            runpy.run_path(SCRIPT, run_name="__main__")
        sys.stdout = sys.__stdout__


def run(folder: str, probe: list[str], arguments: list[str]) -> str:
    """The hash of the weights and of the random state."""
    process = multiprocessing.get_context("fork").Process(
        target=train, args=(folder, probe, arguments)
    )
    process.start()
    process.join()
    return Path(folder, "output").read_text().split()[-1]


def row(family: str, mode: str, step: int) -> list[str]:
    arguments = [family, mode, f"--steps={step + 2}"]
    with tempfile.TemporaryDirectory() as folder:
        plain = run(folder, [], arguments)
        probed = run(folder, [f"--profile-at={step}"], arguments)
        lines = next(Path(folder).glob("*.ulpscope.jsonl")).read_text().splitlines()
    events = list(map(json.loads, lines))
    profile = next((it for it in events if it["type"] == "profile" and it["asked"]), None)
    if profile is None:
        return [family, mode, *(it["message"] for it in events if "message" in it)]
    remedies = [
        it["remedy"] for it in (profile, *profile["flips"], *profile["samples"]) if "remedy" in it
    ]
    blamed = [f"{Path(it['file']).name}:{it['line']}" for each in remedies for it in each["lines"]]
    first = profile["lines"][0]
    return [
        *(family, mode, f"{profile['error']:.1%}", f"{profile['floor']:.1%}"),
        f"{first.get('module', '')} {first['share']:.0%}{' (rough)' * profile['rough']}",
        ", ".join(blamed) or "none",
        ", ".join({it["finding"]["kind"] for it in events if it["type"] == "finding"}) or "none",
        "; ".join(it["what"] for it in profile["unseen"]) or "nothing",
        "yes" if plain == probed else "NO",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODELS))
    parser.add_argument("--mode", choices=["autocast", "bfloat16"])
    parser.add_argument("--step", type=int, default=1)
    args = parser.parse_args()
    import transformers.modeling_utils  # noqa: F401 - once, for all the runs

    print("| Model | Mode | Error | Floor | First line | Blamed | Findings | Unseen | Same bits |")
    for family in args.families:
        for mode in [args.mode] if args.mode else ["autocast", "bfloat16"]:
            print(f"| {' | '.join(row(family, mode, args.step))} |", flush=True)


if __name__ == "__main__":
    main()
