"""Real launchers under `--exec`, and workers that only ULPSCOPE_WATCH reaches."""

import os
import socket
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from commands import PROBE, TRAINER, execute, line_of, report, run
from ranks import records_of

RANK = TRAINER.replace(
    "model, first =",
    "import torch.distributed as dist; dist.init_process_group('gloo'); model, first =",
).replace("print(", "dist.barrier(); print(")
HELPER = "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)])"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_found(folder, ranks):
    told = report(folder, "run")
    assert (len(told["runs"]), told["watched"], told["incidents"]) == (1, "all", [])
    assert {(it["step"], it["line"]) for it in told["findings"]} == {(2, line_of("# origin"))}
    trainers = [it for it in records_of(folder / "run") if it.events("step")]
    assert [it.start["rank"] for it in trainers] == ranks
    return told


@pytest.mark.parametrize(
    ("command", "source", "ranks"),
    [
        ("torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port PORT", RANK, [0, 1]),
        ("accelerate launch --cpu", TRAINER, [0]),
        ("deepspeed --num_gpus 1 --master_addr 127.0.0.1 --master_port PORT", RANK, [0]),
    ],
    ids=["torchrun", "accelerate", "deepspeed"],
)
def test_a_launcher_leaves_no_record_of_its_own(tmp_path, command, source, ranks):
    (tmp_path / "train.py").write_text(source)
    words = command.replace("PORT", free_port()).split()
    done = execute(tmp_path, *words, "train.py", BAD_STEP="2", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    assert len(assert_found(tmp_path, ranks)["processes"]) == len(ranks) + 1


def test_a_console_script_given_as_the_script_is_followed(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    accelerate = Path(sys.executable).with_name("accelerate")
    words = [*PROBE, "--dir", "run", accelerate, "launch", "--cpu", "train.py"]
    done = run(tmp_path, words, BAD_STEP="2", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    assert_found(tmp_path, [0])


def test_a_rank_with_no_group_is_watched_and_its_helper_is_not(tmp_path):
    helper = f"import subprocess; subprocess.run([sys.executable, '-c', {HELPER!r}], check=True); "
    (tmp_path / "train.py").write_text(TRAINER.replace("print(", f"{helper}print("))
    done = execute(tmp_path, "env", "RANK=1", "WORLD_SIZE=2", "python", "train.py", BAD_STEP="2")
    assert done.returncode == 0, done.stderr
    assert len(assert_found(tmp_path, [1])["processes"]) == 2


def test_a_rank_that_restarts_itself_is_still_watched(tmp_path):
    again = "'again' in sys.argv or os.execv(sys.executable, [sys.executable, __file__, 'again']); "
    (tmp_path / "train.py").write_text(TRAINER.replace("print(", f"{again}print("))
    execute(tmp_path, "env", "RANK=0", "WORLD_SIZE=1", "python", "train.py")
    assert [len(it.events("step")) for it in records_of(tmp_path / "run")] == [0, 4, 4]


def test_the_losses_are_those_of_an_unwatched_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    done = execute(tmp_path, "python", "train.py")
    assert done.stdout == run(tmp_path, ["python", "train.py"]).stdout != ""
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_a_script_below_a_command(tmp_path, method):
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "parent.py").write_text(
        "import os, runpy, torch.multiprocessing as mp\n"
        "def work(_): os.environ['RANK'] = '0'; runpy.run_path('train.py')\n"
        f"if __name__ == '__main__': mp.start_processes(work, start_method={method!r})\n"
    )
    done = execute(tmp_path, "python", "parent.py", BAD_STEP="2")
    assert done.returncode == 0, done.stderr
    assert len(assert_found(tmp_path, [0])["processes"]) == 2


def test_the_probe_below_a_command_joins_its_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    done = execute(tmp_path, *PROBE, "--on-fault", "exit", "train.py", BAD_STEP="2")
    assert (done.returncode, "No trainer" in done.stderr) == (3, False), done.stderr
    assert [it["step"] for it in report(tmp_path, "run")["findings"]] == [2]


def test_the_variable_reaches_a_worker_with_an_unrelated_parent(tmp_path):
    """The test is that parent. The worker's Python has the wheel, and no PYTHONPATH."""
    project = Path(__file__).parents[2]
    built = run(tmp_path, [sys.executable, "-m", "build", "--wheel", "--outdir", ".", project])
    assert built.returncode == 0, built.stderr
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(packages)
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "train.py").write_text(TRAINER)

    def worker(value, *words):
        python = tmp_path / "env" / "bin" / "python"
        return run(tmp_path, [python, *words], ULPSCOPE_WATCH=value, PYTHONPATH="", BAD_STEP="2")

    done = worker(os.fspath(tmp_path / "run"), "train.py")
    assert done.returncode == 0, done.stderr
    assert_found(tmp_path, [0])
    mistaken = worker("1", "-c", "import torch")
    assert mistaken.returncode == 0
    assert "is not watched: ULPSCOPE_WATCH names no run folder" in mistaken.stderr
    assert "ulpscope" not in worker("", "-c", "import sys; print(*sys.modules)").stdout
