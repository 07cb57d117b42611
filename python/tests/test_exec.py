"""`--exec` runs any command as a shell would, and watches the trainers below it."""

import os
import signal
import subprocess
import sys

import pytest

from commands import PROBE, TRAINER, environment, execute, line_of, report, run
from ranks import records_of
from trainer import HANG_SECONDS, wait_for

COUNTS_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(seen))
"""


def test_a_shell_script_that_trains_and_resumes_is_one_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "job.sh").write_text(
        "python train.py --save\n"
        "python -c \"import torch; torch.save(torch.load('saved.pt'), 'saved.pt')\"\n"
        "BAD_STEP=6 EXIT_CODE=7 python train.py\n"
    )
    done = execute(tmp_path, "bash", "job.sh")
    assert done.returncode == 7, done.stderr
    assert "No trainer" not in done.stderr
    _launcher, first, resumed = records_of(tmp_path / "run")
    assert [it.events("end")[0]["exitCode"] for it in (first, resumed)] == [0, 7]
    assert resumed.start["script"] == str(tmp_path / "train.py")
    assert resumed.events("model")[0]["layers"][1]["line"] == line_of("# definition")
    assert [(it["step"], it["path"]) for it in resumed.events("restore")] == [
        (4, str(tmp_path / "saved.pt"))
    ]
    told = report(tmp_path, "run")
    assert (len(told["runs"]), told["watched"]) == (1, "all")
    assert [(it["step"], it["line"]) for it in told["findings"]] == [(6, line_of("# origin"))]
    assert [it["kind"] for it in told["incidents"]] == ["exit"]


def test_a_helper_imports_nothing_and_the_users_sitecustomize_runs(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("MINE = True")
    helper = "import sys, sitecustomize as s; print(s.MINE, sys.path, *sorted(sys.modules))"
    path = os.pathsep.join(filter(None, [str(tmp_path / "own"), os.environ.get("PYTHONPATH")]))
    plain = run(tmp_path, [sys.executable, "-c", helper], PYTHONPATH=path)
    done = execute(tmp_path, sys.executable, "-c", helper, PYTHONPATH=path)
    assert plain.stdout.startswith("True")
    assert done.stdout.replace(" _ulpscope_startup", "") == plain.stdout


def test_input_passes_through_and_no_trainer_is_not_health(tmp_path):
    echo = "import sys; print(sys.stdin.read())"
    done = run(tmp_path, [*PROBE, "--exec", sys.executable, "-c", echo], input="typed")
    assert (done.returncode, done.stdout) == (0, "typed\n")
    recording, warning = done.stderr.splitlines()
    assert "Recording this run" in recording and "No trainer was watched" in warning
    assert report(tmp_path)["error"]["code"] == "nothing-watched"


@pytest.mark.parametrize("name", ["TERM", "INT", "KILL"])
def test_death_by_a_signal_passes_through(tmp_path, name):
    die = f"import os, signal as s; s.signal(2, s.SIG_DFL); os.kill(os.getpid(), s.SIG{name})"
    assert execute(tmp_path, sys.executable, "-c", die).returncode == -signal.Signals[f"SIG{name}"]


@pytest.fixture
def counting(tmp_path):
    """The probe, over a command that exits with 10 plus the number of its SIGTERMs."""
    words = [*PROBE, "--exec", sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(
        words, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, start_new_session=True
    ) as probe:
        probe.stdout.readline()
        yield probe
        probe.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_command_gets_a_signal_exactly_once(counting, send):
    send(counting.pid, signal.SIGTERM)
    assert counting.wait(HANG_SECONDS) == 11


def test_killing_the_probe_kills_the_command(counting):
    counting.kill()
    os.set_blocking(counting.stdout.fileno(), False)
    assert wait_for(lambda: counting.stdout.read() == b"")  # Nothing has the pipe open any more.


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["job.sh"], "Put --exec before it: --exec bash job.sh"),
        (["bash", "job.sh"], "Put --exec before it: --exec bash"),
        (["sh", "job.sh"], "Put --exec before it: --exec sh"),
        (["--exec", "SEED=1", "bash", "job.sh"], "use --exec env SEED="),
        (["--exec", "job.sh"], "Use --exec bash job.sh"),
        (["--exec", "bash job.sh"], "Remove the quotes"),
        (["--exec", "no-such-launcher"], "there is no command 'no-such-launcher'"),
    ],
)
def test_a_mistaken_command_gets_a_hint(tmp_path, words, hint):
    (tmp_path / "job.sh").write_text("#!/bin/bash\necho hello\n")
    (tmp_path / "sh").mkdir()
    done = run(tmp_path, [*PROBE, *words])
    assert (done.returncode, hint in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / ".ulpscope").exists()


def test_a_shell_script_needs_no_first_line_and_no_suffix(tmp_path):
    (tmp_path / "job").write_text('echo "$1"\nexit 5\n')
    (tmp_path / "job").chmod(0o755)
    done = execute(tmp_path, "./job", "two words")
    assert (done.returncode, done.stdout) == (5, "two words\n")
    assert "use --exec bash job" in run(tmp_path, [*PROBE, "job"]).stderr
