"""The runner of `npm run test:cuda`, on stages that need no GPU."""

import os
import runpy
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from trainer import wait_for

RUNNER = runpy.run_path(str(Path(__file__).parent / "cuda" / "run.py"), run_name=__name__)
Run, Stage = RUNNER["Run"], RUNNER["Stage"]

TESTS = """
import os, pathlib, threading
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3, "the sum is wrong"
def test_hangs():
    here = pathlib.Path(__file__)
    here.with_name("written").write_text(str(os.getpid()))
    here.with_name("written").rename(here.with_name("hangs"))
    threading.Event().wait()
def test_comes_too_late(): pass
"""


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@pytest.fixture
def outcomes_of(tmp_path):
    """The clock stands still until a test hangs, and then jumps to the end of the first stage."""
    (tmp_path / "test_it.py").write_text(TESTS)

    def outcomes_of(*stages):
        with (tmp_path / "log").open("w") as log:
            run = Run("cpu", tmp_path, log, 1, clock=lambda: 10 * (tmp_path / "hangs").exists())
            return list(run.stages(stages, seconds=10 * len(stages)))

    return outcomes_of


def test_a_stage_that_hangs_is_ended_and_says_what_it_did_not_reach(outcomes_of, tmp_path):
    file = str(tmp_path / "test_it.py")
    outcomes = outcomes_of(Stage("first", 1, (file,)), Stage("next", 1, (file, "-k", "passes")))
    names = [
        [
            [name.rpartition("::test_")[2] for name in it]
            for it in (o.passed, o.failed, o.not_reached)
        ]
        for o in outcomes
    ]
    assert names == [[["passes"], ["fails"], ["hangs", "comes_too_late"]], [["passes"], [], []]]
    assert "2 not reached: out of time" in outcomes[0].describe()
    assert "the sum is wrong" in (tmp_path / "log").read_text()
    assert (RUNNER["exit_code"](outcomes), RUNNER["exit_code"](outcomes[1:])) == (1, 0)
    wait_for(lambda: has_ended(int((tmp_path / "hangs").read_text())))


def test_what_is_packed_needs_no_install_and_suits_the_oldest_python(tmp_path):
    RUNNER["pack"](tmp_path)
    code = "import websockets.asyncio.server, websockets.sync.client"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path / "websockets", check=True)
    (websockets,) = distributions(path=[str(tmp_path / "websockets")])
    assert websockets.metadata["Requires-Python"] == ">=3.10"
    assert (tmp_path / "torchao" / "torchao" / "float8").is_dir()
    assert list(tmp_path.rglob("*.so")) == []


def test_a_stage_that_cannot_run_does_not_count_as_passed(outcomes_of, tmp_path):
    *unreached, empty = outcomes_of(
        Stage("a", 1, (), needs_gpu=True),
        Stage("b", 1, (), needs=("a_package_that_nobody_has",)),
        Stage("c", 1, (str(tmp_path / "test_it.py"), "-k", "nothing")),
    )
    assert [it.why for it in unreached] == ["it needs a GPU", "it needs a_package_that_nobody_has"]
    assert (RUNNER["exit_code"](unreached), RUNNER["exit_code"]([empty])) == (2, 1)
