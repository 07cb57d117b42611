"""Runs `ulpscope check` on a distilgpt2 fine-tune, and compares its figures with torchao's.

The trainer repeats one step, with AdamW at a rate of zero, so that torchao can be run on the same.
Times are CPU seconds, which a busy machine changes little.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]
NAME = "distilbert/distilgpt2"
WARM_STEPS = 9  # Automatic profiles and most audits are over by then.
LATER_STEPS = 5  # A heap that the check had left larger would raise their peak.


def model_and_losses(rows, tokens):
    ids = AutoTokenizer.from_pretrained(NAME)((ROOT / "README.md").read_text()[:3000]).input_ids
    batch = torch.tensor((ids * rows)[: rows * tokens]).view(rows, tokens)

    def losses(model):
        torch.manual_seed(0)
        yield model(batch, labels=batch).loss

    return AutoModelForCausalLM.from_pretrained(NAME).train(), losses


def train(options):
    model, losses = model_and_losses(options.rows, options.tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    while True:
        started = time.process_time()
        optimizer.zero_grad()
        next(losses(model)).backward()
        optimizer.step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(time.process_time() - started, peak, flush=True)


def check(options, folder):
    probe = [sys.executable, "-m", "ulpscope", "--dir", folder]
    script = [__file__, "--train", *sys.argv[1:]]
    with subprocess.Popen([*probe, *script], stdout=subprocess.PIPE, text=True) as trainer:
        try:
            before = [trainer.stdout.readline().split() for _ in range(WARM_STEPS)]
            command = ["node", ROOT / "dist" / "cli.js", "check", folder, "--json"]
            flags = ["--recipe", options.recipe, "--budget", options.budget]
            started = time.monotonic()
            table = json.loads(subprocess.check_output([*command, *flags]))
            seconds = time.monotonic() - started
            reader = resource.getrusage(resource.RUSAGE_CHILDREN)
            last = (table["effects"].get("chosen") or table["effects"]["all"])["step"]
            during = [trainer.stdout.readline().split() for _ in range(WARM_STEPS, last + 1)]
            after = [trainer.stdout.readline().split() for _ in range(LATER_STEPS)]
        finally:
            trainer.kill()
    step = statistics.median(float(it[0]) for it in before[3:])
    added = sum(float(it[0]) - step for it in during)
    print(table["conclusion"])
    print(f"A step takes {step:.2f} s. The check added {added / step:.1f} step times to training.")
    own = reader.ru_utime + reader.ru_stime
    print(f"The command ran for {seconds:.0f} s, and itself used {own / step:.1f} step times.")
    print(f"Peak memory is {int(after[-1][1]) / int(before[-1][1]):.3f} times training's.")
    return table


def compare_with_torchao(options, table):
    sys.path.append(str(ROOT / "python" / "tests"))
    from fp8_oracle import converted, effect, step_of, with_linear_layers

    model, losses = model_and_losses(options.rows, options.tokens)
    exact = step_of(with_linear_layers(model), losses)
    rows = sorted(table["layers"], key=lambda it: it["effect"]["gradientError"])
    chosen = [it["module"] for it in rows if it["decision"] == "convert"]
    trials = {"all": ([it["module"] for it in rows], table["effects"]["all"])}
    if chosen:
        trials["chosen"] = chosen, table["effects"]["chosen"]
    trials.update({it["module"]: ([it["module"]], it["effect"]) for it in rows[:: options.every]})
    print("Layers: gradient error (torchao's), loss change (torchao's)")
    for title, (layers, ours) in trials.items():
        theirs = effect(exact, step_of(converted(model, layers, options.recipe), losses))
        print(
            f"{title}: {ours['gradientError']:.2%} ({theirs['gradientError']:.2%}), "
            f"{ours['lossChange']:+.4f} ({theirs['lossChange']:+.4f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--budget", default="10%")
    parser.add_argument("--every", type=int, default=6, help="compare every nth layer alone")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.train:
        train(options)
    with tempfile.TemporaryDirectory() as folder:
        compare_with_torchao(options, check(options, folder))
