"""Runs `python -m ulpscope` as a user does, for tests in which processes start one another."""

import json
import os
import subprocess
import sys
from pathlib import Path

from trainer import HANG_SECONDS

CLI = Path(__file__).parents[2] / "dist" / "cli.js"
PROBE = [sys.executable, "-m", "ulpscope"]

# It resumes from saved.pt if that exists, and loads it before it builds the optimizer.
TRAINER = """
import os, sys, torch, torch.nn as nn
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)  # definition

    def forward(self, x, gain):
        return self.up(x) / gain  # origin

saved = torch.load("saved.pt") if os.path.exists("saved.pt") else None
model, first = Net(), saved["step"] if saved else 0
if saved:
    model.load_state_dict(saved["model"])
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
if saved:
    opt.load_state_dict(saved["opt"])
for step in range(first, first + 4):
    loss = model(torch.randn(2, 4), float(str(step) != os.environ.get("BAD_STEP"))).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
if "--save" in sys.argv:
    torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "step": 4}, "saved.pt")
print("loss", loss.item())
sys.exit(int(os.environ.get("EXIT_CODE", 0)))
"""


def line_of(marker, source=TRAINER):
    return next(number for number, line in enumerate(source.split("\n"), 1) if marker in line)


def environment(**variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "no_proxy": "127.0.0.1"}
    return {**os.environ, **quiet, "PATH": path, "ULPSCOPE_DEBUG": "1", **variables}


def run(folder, words, *, input=None, **variables):
    done = subprocess.run(
        words,
        cwd=folder,
        env=environment(**variables),
        input=input or "",
        capture_output=True,
        text=True,
        timeout=2 * HANG_SECONDS,
    )
    assert "turned off" not in done.stderr, done.stderr
    return done


def execute(folder, *words, flags=(), **options):
    """Runs a command under --exec, with the run in `folder / "run"`."""
    return run(folder, [*PROBE, "--dir", "run", *flags, "--exec", *words], **options)


def report(folder, *arguments):
    return json.loads(run(folder, ["node", str(CLI), "report", "--json", *arguments]).stdout)
