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


# Replica 1 refuses to commit step 5, which replica 0 commits. So it falls behind, and heals.
REFUSAL = """
import datetime, multiprocessing, os, time, torch, torchft, ulpscope
from torchft.coordination import LighthouseServer
os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")

def train(replica, lighthouse):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ.update(MASTER_PORT=str(store.port), TORCHFT_LIGHTHOUSE=lighthouse.get())
    model = torch.nn.Linear(4, 1)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01)
    ulpscope.watch(model, sgd, dir="run")
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=datetime.timedelta(seconds=60)),
        state_dict=model.state_dict, load_state_dict=model.load_state_dict,
        min_replica_size=1, replica_id=str(replica), hostname="127.0.0.1",
    )
    parallel, opt = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, sgd)
    refusals = [5] * replica
    while manager.current_step() < 12:
        time.sleep(0.2)  # Replicas learn of each other by two heartbeats.
        opt.zero_grad()
        parallel(torch.randn(8, 4)).square().mean().backward()
        if manager.current_step() in refusals:
            manager.report_error(RuntimeError(f"refused {refusals.pop()}"))
        opt.step()
    manager.shutdown()
    import atexit; atexit._run_exitfuncs()  # a forked child runs no exit handlers

fork = multiprocessing.get_context("fork")
address = fork.SimpleQueue()
replicas = [fork.Process(target=train, args=(n, address), daemon=True) for n in range(2)]
[replica.start() for replica in replicas]
lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=2)
[address.put(f"http://127.0.0.1:{lighthouse.address().rsplit(':', 1)[1]}") for _ in replicas]
[replica.join() for replica in replicas]
lighthouse.shutdown()
"""

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def isolation():
    is_allowed = (
        shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], check=False).returncode
    )
    return ISOLATED if is_allowed else []


def test_a_torchft_replica_that_fails_a_commit_is_dropped_and_heals(tmp_path):
    (tmp_path / "job.py").write_text(REFUSAL)
    command = [*isolation(), sys.executable, "job.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=5 * HANG_SECONDS)
    report = report_of(tmp_path / "run")
    (incident,) = report["incidents"]
    assert (gist(incident), incident["replica"]) == (("dropped", 0, 5, 0, True), "1")
    assert "RuntimeError: refused 5" in incident["cause"]
    assert (incident["verification"]["outcome"], report["findings"], report["gaps"]) == (
        "same",
        [],
        [],
    )
    assert [process["finishedSteps"] for process in report["processes"]] == [12, 12]


CONTROLLER = """
import os, signal, sys, threading
import monarch.actor
from monarch.actor import Actor, context, endpoint, this_host

trouble, folder = sys.argv[1], os.path.abspath("run")
signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job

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
    command = [
        *isolation(),
        sys.executable,
        "-m",
        "ulpscope",
        "--dir=run",
        "controller.py",
        trouble,
    ]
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
