"""What Windows lacks or refuses, imitated. test_ranks spawns workers, as it and macOS do."""

import json
import os
import subprocess
import sys

from trainer import HANG_SECONDS

LIKE_WINDOWS = """
import faulthandler, os, runpy, signal, sys
import psutil, torch, torch._dynamo  # first, since they were built for this system

lacking = {
    os: "fork register_at_fork pread pwrite fchmod fdatasync getuid getpgid killpg uname sysconf "
    "posix_fallocate sched_getaffinity getloadavg statvfs O_CLOEXEC O_NONBLOCK",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 pthread_sigmask "
    "pthread_kill setitimer alarm siginterrupt",
    faulthandler: "register unregister",
}
for module, names in lacking.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)

def refuse_open_files(event, args):
    paths = {"os.rename": args[:2], "os.remove": args[:1]}.get(event, ())
    for path in paths:
        if os.path.realpath(path) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError(13, "The file is being used by another process", str(path))

sys.addaudithook(refuse_open_files)
runpy.run_module("ulpscope", run_name="__main__")
"""

SCRIPT = """
import torch, torch.nn as nn
model = nn.Sequential()
model.add_module("層", nn.Linear(2, 2))
opt = torch.optim.AdamW(model.parameters())
for step in range(4):
    if step == 2:
        torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "last.pt")
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
    with torch.autocast("cpu", dtype=torch.float16):
        model(torch.full((2,), 1e6 if step == 3 else 1.0)).sum().backward()
    opt.step()
"""


def test_on_a_system_like_windows(tmp_path):
    (tmp_path / "windows.py").write_text(LIKE_WINDOWS)
    (tmp_path / "train.py").write_text(SCRIPT, encoding="utf-8")
    narrow = {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0", "LC_ALL": "C"}
    done = subprocess.run(
        [sys.executable, "windows.py", "--dir", "a run", "train.py"],
        cwd=tmp_path,
        env={**os.environ, **narrow, "ULPSCOPE_DEBUG": "1"},
        capture_output=True,
        encoding="cp1252",
        timeout=HANG_SECONDS,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "error at step 3" in done.stderr

    (record,) = (tmp_path / "a run").glob("rank0-*")  # no pulse or endpoint is left behind
    events = [json.loads(line) for line in record.read_text(encoding="utf-8").splitlines()]
    assert [event for event in events if event["type"] == "gap"] == []
    assert {e["finding"]["module"] for e in events if e["type"] == "finding"} == {"層"}
    assert events[-1]["type"] == "end"
