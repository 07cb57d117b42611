"""A script's exception prints as it does without the probe, and the probe's own keep its frames."""

import subprocess
import sys

import pytest

from origins import script
from trainer import PRELUDE

FAILURES = """
import logging, multiprocessing, signal, threading, traceback

class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: {}["missing"])

def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda *_: None)
    layer(x)

def under_a_mode():
    with torch.device("cpu"):
        F.cross_entropy(model(x), y + 5)

def interrupted():
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.raise_signal(signal.SIGALRM)

def chained():
    try:
        F.cross_entropy(model(x), y[:3])
    except ValueError as error:
        raise KeyError("batch") from error

FAILURES = [
    lambda: model(x[:, :2]),
    lambda: model(x) @ x,
    lambda: F.cross_entropy(model(x), y + 5),
    lambda: model(x).backward(),
    lambda: Failing.apply(model(x)).sum().backward(),
    lambda: opt.step(lambda: model(None)),
    lambda: nn.utils.clip_grad_norm_(model.parameters(), "one"),
    lambda: torch.load("missing.pt"),
    lambda: torch.optim.SGD([]),
    lambda: model.load_state_dict({}),
    lambda: torch.compile(lambda: (model(x), print(end=""), torch.load("no")), backend="eager")(),
    hooked, under_a_mode, interrupted, chained,
]

def fail_in_every_way():
    for fail in FAILURES:
        if step == 7 or "compile" not in fail.__code__.co_names:
            try:
                fail()
            except Exception:
                logging.exception("It failed.")
    for worker in (threading.Thread, multiprocessing.get_context("fork").Process):
        running = worker(target=torch.load, args=["missing.pt"], name="worker")
        running.start(); running.join()
"""
STEP = "F.cross_entropy(model(x), y).backward(); opt.step()\n"
OWN_HOOK = "import sys; sys.excepthook = lambda *it: traceback.print_tb(it[2])\n"
CAUGHT = script(loop=STEP + "if step in (0, 7): fail_in_every_way()", setup=FAILURES)
UNCAUGHT = script(loop=STEP, setup=FAILURES) + "chained()"


def errors_of(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    lines = [it for it in done.stderr.splitlines() if not it.startswith("[ulpscope]")]
    return done.returncode, lines


@pytest.mark.parametrize(
    ("source", "target", "flags"),
    [
        (CAUGHT + "chained()", ["train.py"], []),
        (CAUGHT, ["train.py"], ["--no-audits"]),
        (UNCAUGHT, ["-m", "train"], []),
        (OWN_HOOK + UNCAUGHT, ["train.py"], []),
        (UNCAUGHT, ["train.py"], ["--exec", sys.executable]),
        ("def broken(:", ["train.py"], []),
    ],
    ids=["audited", "ordinary", "a module", "its own hook", "a command", "a syntax error"],
)
def test_a_traceback_is_that_of_plain_python(tmp_path, source, target, flags):
    (tmp_path / "train.py").write_text(PRELUDE + source)
    plain = errors_of(tmp_path, *target)
    assert any("train.py" in line for line in plain[1])
    assert errors_of(tmp_path, "-m", "ulpscope", *flags, *target) == plain


@pytest.mark.parametrize(
    ("setup", "exit_code", "frame"),
    [
        ("import ulpscope.integrations.torch_optim as it; it.argument = None", 1, "_check_step"),
        ("import ulpscope.step.steps as it; it.take_vitals = None", 0, "_measure"),
    ],
)
def test_the_probes_own_error_keeps_its_frames(start, setup, exit_code, frame):
    run = start(script(setup=setup)).finish()
    assert run.exit_code == exit_code
    assert f"in {frame}" in run.stderr
