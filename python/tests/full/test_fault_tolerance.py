"""torchft and Monarch themselves, with real training and real kills."""

import shutil
import subprocess
import sys

import pytest

from attempts import gist, report_of
from trainer import FIXTURES, HANG_SECONDS

EXAMPLE = FIXTURES.parents[1] / "examples" / "torchft_heal" / "run.py"


@pytest.mark.parametrize("transfer", ["sound", "lossy"])
def test_a_torchft_replica_is_killed_and_rejoins(tmp_path, transfer):
    flags = ["--kill-step=7", *(["--lossy"] if transfer == "lossy" else [])]
    command = [sys.executable, EXAMPLE, "--dir", tmp_path, *flags]
    subprocess.run(command, check=True, timeout=5 * HANG_SECONDS)
    assert "turned off" not in (tmp_path / "stderr.log").read_text()

    report = report_of(tmp_path)
    (incident,) = report["incidents"]  # so the heals at step 0 are none
    assert (gist(incident), incident["replica"]) == (("killed", 0, 7, 0, True), "2")
    stages = {stage["stage"] for stage in incident["stages"]}
    assert stages == {"cause", "detection", "restart", "transfer", "goodStep"}
    assert incident["consequences"] == ["2 other replicas went on without it"]
    finished = [it["finishedSteps"] for it in report["processes"] if it["status"] == "finished"]
    assert finished == [finished[0]] * 3

    kinds = [finding["kind"] for finding in report["findings"]]
    expected = ("differs", ["lossy-transfer"]) if transfer == "lossy" else ("same", [])
    assert (incident["verification"]["outcome"], kinds) == expected


CONTROLLER = """
import os, signal, sys, threading
import monarch.actor
from monarch.actor import Actor, context, endpoint, this_host

trouble, folder = sys.argv[1], os.path.abspath("run")

class Trainer(Actor):
    @endpoint
    def train(self, first_attempt):
        import torch, ulpscope
        model = torch.nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        ulpscope.watch(model, opt, dir=folder)
        for step in range(10):
            if (first_attempt, context().actor_instance.rank.rank, step) == (True, 1, 6):
                if trouble == "raise":
                    raise ValueError("boom")
                os.kill(os.getpid(), signal.SIGKILL)
            model(torch.randn(4)).square().sum().backward()
            opt.step()
            opt.zero_grad()

failed = threading.Event()
if trouble == "kill":
    monarch.actor.unhandled_fault_hook = lambda failure: failed.set()
if trouble != "none":
    procs = this_host().spawn_procs({"cpus": 2})
    trainers = procs.spawn("trainers", Trainer)
    trainers.slice(cpus=0).train.call_one(True).get()
    trainers.slice(cpus=1).train.broadcast(True)
    while not failed.wait(0.1):  # in slices, or Monarch's KeyboardInterrupt would wait too
        pass
    procs.stop().get()
procs = this_host().spawn_procs({"cpus": 2})
procs.spawn("trainers", Trainer).train.call(False).get()
"""


def run_monarch(folder, trouble):
    (folder / "controller.py").write_text(CONTROLLER)
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        isolated = []
    command = [*isolated, sys.executable, "-m", "ulpscope", "--dir=run", "controller.py", trouble]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=5 * HANG_SECONDS, check=False
    )
    assert "turned off" not in done.stderr, done.stderr
    return done, report_of(folder / "run")


def test_a_healthy_monarch_job_has_no_incident(tmp_path):
    done, report = run_monarch(tmp_path, "none")
    assert (done.returncode, report["incidents"]) == (0, [])
    assert sorted(it["rank"] for it in report["processes"] if it["finishedSteps"] == 10) == [0, 1]


def test_a_killed_actor_still_reaches_the_scripts_own_hook(tmp_path):
    done, report = run_monarch(tmp_path, "kill")
    assert done.returncode == 0, done.stderr
    (incident,) = report["incidents"]
    assert gist(incident) == ("killed", 1, 6, 6, True)
    assert any("Killed(sig=9)" in stage["text"] for stage in incident["stages"])


def test_an_unhandled_actor_failure_still_ends_the_job(tmp_path):
    done, report = run_monarch(tmp_path, "raise")
    assert done.returncode != 0
    assert "Unhandled monarch error" in done.stderr
    (incident,) = report["incidents"]
    assert (incident["rank"], incident["step"], incident["recovered"]) == (1, 6, False)
    assert "ValueError: boom" in incident["cause"]
