"""Real ranks under torchrun, as if each were on a host with a wall clock of its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from attempts import gist, loop, report_of
from trainer import HANG_SECONDS, PRELUDE

# It runs before the probe. A clock that was set stays so for the restart.
HOST = """
import os, pathlib, runpy, socket, sys, time
rank = os.environ["RANK"]
os.environ["ATTEMPT"] = os.environ["TORCHELASTIC_RESTART_COUNT"]
real, ahead = time.time, pathlib.Path(f"../ahead-{rank}")
time.time = lambda: real() + float(ahead.read_text())
socket.gethostname = lambda: f"node{rank}"
read = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: rank.encode() if path.name == "boot_id" else read(path)
sys.argv = ["ulpscope", "--dir", "../run", "../train.py"]
runpy.run_module("ulpscope", run_name="__main__")
"""

TROUBLE = """
STEPS = 30

def note(what):
    with open("../truth", "a") as file:
        print(what, time.monotonic(), file=file)

def trouble(point, step):
    if (attempt, point, step, rank) == (0, "between", 7, 0):
        with open("../ahead", "w") as file:
            file.write("-7200")
        os.replace("../ahead", "../ahead-0")
    if (attempt, point, step, rank) == (0, "forward", 13, 1):
        note("down"); kill()
    if (attempt, point, step, rank) == (1, "backward", 22, 2):
        note("down"); raise ValueError("boom")
    if (attempt, point, step, rank) in [(1, "optimizer", 10, 1), (2, "optimizer", 20, 2)]:
        note("up")
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The first rank to fail has the latest clock, and rank 0's is set back two hours."""
    folder = tmp_path_factory.mktemp("skewed")
    (folder / "cwd").mkdir()
    (folder / "host.py").write_text(HOST)
    (folder / "train.py").write_text(PRELUDE + loop(TROUBLE))
    for rank, seconds in enumerate([0, 5400, 2]):
        (folder / f"ahead-{rank}").write_text(str(seconds))
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "--max-restarts=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "../host.py"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder / "cwd", env=env, check=True, timeout=3 * HANG_SECONDS)
    return folder


@pytest.mark.parametrize("has_one_disk", [True, False])
def test_causes_order_and_downtime_are_right(job, tmp_path, has_one_disk):
    run_dir = shutil.copytree(job / "run", tmp_path / "run")
    # On a disk of its own, a host sees no offset from the file system's clock.
    for record in [] if has_one_disk else run_dir.glob("*.ulpscope.jsonl"):
        text = record.read_text()
        record.write_text(re.sub(r',"clockOffset":[-\d.]+', "", text))
    report = report_of(run_dir)
    incidents = report["incidents"]
    assert [gist(it) for it in incidents] == [
        ("killed", 1, 13, 3, True),
        ("exception", 2, 22, 2, True),
    ]

    times = [float(line.split()[1]) for line in (job / "truth").read_text().splitlines()]
    for incident, down, up in zip(incidents, times[::2], times[1::2], strict=True):
        assert incident["downtimeSeconds"] == pytest.approx(up - down, abs=1)
        stages = [stage["stage"] for stage in incident["stages"]]
        assert stages == ["cause", "detection", "restart", "transfer", "goodStep"]
    assert incidents[1]["time"] - incidents[0]["time"] == pytest.approx(
        times[2] - times[0], abs=2.5
    )
    assert report["goodput"]["downSeconds"] == pytest.approx(
        sum(times[1::2]) - sum(times[::2]), abs=5
    )
