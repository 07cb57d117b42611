"""Runs real training scripts, with or without the probe, each in a process of its own."""

import atexit
import importlib
import json
import multiprocessing
import os
import re
import runpy
import signal
import sys
import textwrap
import time
import traceback
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "test" / "fixtures"
HANG_SECONDS = 120
DEVICE = os.environ.get("ULPSCOPE_TEST_DEVICE", "cpu")
# A script with any of these picks its own device, or needs its data on the CPU.
PLACED = re.compile(r"DataLoader|gloo|--device|device=|\.cuda\(")

# Forked from a process that has imported torch, which saves seconds on each test.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo"])

PRELUDE = "import torch, torch.nn as nn, torch.nn.functional as F; torch.manual_seed(0)\n"


def wait_for(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Trainer:
    """`script` is a path, or source that gets PRELUDE. `flags` is None to run without the probe."""

    def __init__(self, folder, script, flags=()):
        folder.mkdir(parents=True)
        self.folder = folder
        self.run_dir = folder / "run"
        if isinstance(script, str):
            (folder / "train.py").write_text(PRELUDE + textwrap.dedent(script))
            script = folder / "train.py"
        self.script = script
        argv = None if flags is None else ["--dir", str(self.run_dir), *flags, str(script)]
        self.process = _context.Process(target=_child, args=(folder, script, argv))
        self.process.start()

    def finish(self):
        self.process.join(HANG_SECONDS)
        assert self.process.exitcode is not None, f"the trainer hangs:\n{self.stderr}"
        return self

    @property
    def exit_code(self):
        return self.process.exitcode

    @property
    def stdout(self):
        # In some releases of torch, gloo prints a line from each rank, in any order.
        return re.sub(r"(?m)^.*connected peer ranks.*\n+", "", (self.folder / "stdout").read_text())

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def events(self, type=None):
        records = list(self.run_dir.glob("*.ulpscope.jsonl"))
        lines = records[0].read_text().split("\n")[:-1] if records else []
        return [event for event in map(json.loads, lines) if type in (None, event["type"])]

    @property
    def findings(self):
        return list({e["finding"]["id"]: e["finding"] for e in self.events("finding")}.values())

    @property
    def first_bad_loss(self):
        return next(e["step"] for e in self.events("step") if isinstance(e.get("loss"), str))

    @property
    def endpoint_file(self):
        return wait_for(lambda: next(self.run_dir.glob("*.endpoint.json"), None))

    def line_of(self, marker):
        lines = self.script.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if marker in line)


def _child(folder, script, argv):
    os.chdir(folder)
    os.environ.update(OUT_DIR=str(folder), ULPSCOPE_DEBUG="1")
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job
    multiprocessing.set_start_method("fork", force=True)
    sys.modules["torch"].set_num_threads(1)
    if DEVICE == "cuda" and not PLACED.search(script.read_text()):
        importlib.import_module("on_cuda").install()
    if DEVICE == "cpu" and "torch.cuda.graph(" in script.read_text():
        importlib.import_module("graphs_on_cpu").install()
    if argv is not None or "ulpscope.watch" in script.read_text():
        importlib.import_module("tampering").use_counting_clock()
    try:
        if argv is None:
            sys.argv = [str(script)]
            runpy.run_path(str(script), run_name="__main__")
        else:
            sys.argv = ["ulpscope", *argv]
            runpy.run_module("ulpscope", run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()
