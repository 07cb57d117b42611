"""Ranks that Slurm or MPI has started, restarts of several agents, and a folder on NFS."""

import os

import pytest

from attempts import Job, at, gist, loop
from ranks import records_of
from ulpscope.core.identity import Identity, scheduled_task
from ulpscope.link.folder import RunFolder
from ulpscope.link.record import Record

TASKS = {
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "open-mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
}
SRUN = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()


@pytest.mark.parametrize(
    ("variables", "task"),
    [
        (SRUN, Identity(2, 4)),
        ({**SRUN, "PMI_RANK": "9", "PMI_SIZE": "16"}, Identity(9, 16)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script
        ({**SRUN, "SLURM_PTY_PORT": "4000"}, None),
    ],
)
def test_which_variables_make_a_task(monkeypatch, variables, task):
    monkeypatch.setattr(os, "environ", variables)
    assert scheduled_task() == task


def test_the_tasks_of_one_srun_share_a_folder_by_default(monkeypatch):
    def folder(**variables):
        monkeypatch.setattr(os, "environ", {**SRUN, **variables})
        return RunFolder(None, "train.py", 0).path

    assert folder(SLURM_PROCID="3") == folder() != folder(SLURM_STEP_ID="1")


@pytest.mark.parametrize("launcher", TASKS)
def test_a_task_that_fails_as_it_starts_keeps_its_rank(job, launcher):
    others_are_up = "while len([it for it in os.listdir('../run') if it.endswith('.pulse')]) < 3"
    script = loop(at("start", 0, f"{others_are_up}: time.sleep(0.01)\n        1 / 0", rank=2))
    job.variables = TASKS[launcher]
    job.run(script.replace('"RANK", "WORLD_SIZE"', repr(job.variables)[1:-1]), ranks=3)
    assert [it.path.name[:5] for it in records_of(job.run_dir)] == ["rank0", "rank1", "rank2"]
    incident = job.incident()
    assert gist(incident) == ("exception", 2, 0, 0, False)
    assert "restart" not in [it["stage"] for it in incident["stages"]]


# One store outlives every attempt, as an agent's does. Gloo has a fresh one each time.
KEPT_STORE = """
    kept = dist.FileStore("../kept-store", -1)
    dist.distributed_c10d._get_default_store = lambda: kept
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
    POISON = "between", 16, 1, 1
    def trouble(point, step):
        if (point, step, rank, attempt) == POISON:
            model[0].register_forward_pre_hook(lambda _, args: args[0] / 0)
"""


def assert_one_group(job):
    """Rank 0 learns where its NaN came from only from a rank in the same group."""
    first, second = (it.findings for it in records_of(job.run_dir) if it.findings)
    assert (first[0].get("fromRank"), second[0]["step"]) == (1, 16)


def test_agents_that_count_restarts_differently_form_one_group(job):
    script = loop(KEPT_STORE + "    STEPS = 17 if attempt else 6\n")
    assert job.run(script, ranks=2) == job.run(ranks=2) == [0, 0]
    assert_one_group(job)


def test_a_rank_that_never_joined_the_last_attempt_finds_this_one(job):
    """In the first attempt only rank 0 joins, and in the second rank 1 gets to the store first."""
    setup = """
    if attempt == 0 and rank == 1:
        dist.get_backend = lambda *_: "fake"
    if attempt == 1 and rank == 0:
        def late():
            while not kept.add("ulpscope/2/1/0/rank-1", 0):
                time.sleep(0.01)
            return kept
        dist.distributed_c10d._get_default_store = late
    STEPS = 17 if attempt else 0
"""
    assert job.run(loop(KEPT_STORE + setup), ranks=2) == job.run(ranks=2) == [0, 0]
    assert_one_group(job)


def test_no_two_ranks_append_to_one_file_and_each_finds_the_others_saves(job):
    setup = """
        def save(done):
            pass
        def trouble(point, step):
            if (point, step, rank, attempt) == ("between", 7, 1, 0):
                torch.save(model.state_dict(), "../weights.pt")
        def load():
            return 7 * bool(attempt and model.load_state_dict(torch.load("../weights.pt")))
    """
    assert job.run(loop(setup), ranks=2) == job.run(ranks=2) == [0, 0]
    assert [it.name for it in job.run_dir.glob("saves*/*")] == ["1.jsonl"]
    assert not (job.run_dir / "saves.jsonl").exists()
    assert job.events("step")[0]["step"] == 7


def test_a_finding_is_sent_to_the_file_server_at_the_next_beat(tmp_path, monkeypatch):
    """NFS sends a file's writes when any descriptor of it is closed."""
    folder, closed, close = RunFolder(tmp_path, "train.py", 0), [], os.close
    record = Record(folder)
    record.open()
    monkeypatch.setattr(os, "close", lambda it: (closed.append(os.fstat(it).st_ino), close(it)))
    record.append("{}", is_metric=True)
    record.tick()
    assert closed == []
    record.append("{}")
    record.tick()
    assert sorted(closed) == sorted(it.stat().st_ino for it in tmp_path.iterdir())
    record.close()


def test_a_store_shows_a_key_that_this_host_has_cached_as_absent(tmp_path, monkeypatch):
    """As on NFS, a name that was not found stays absent until its folder is opened."""
    from ulpscope.ranks import stores

    absent, open_descriptor = set(), os.open

    def open_file(path, mode):
        if path in absent or not os.path.exists(path):
            absent.add(path)
            raise FileNotFoundError(path)
        return open(path, mode)

    def open_folder(path, *args):
        absent.difference_update([it for it in absent if os.path.dirname(it) == str(path)])
        return open_descriptor(path, *args)

    monkeypatch.setattr(stores, "open", open_file, raising=False)
    monkeypatch.setattr(os, "open", open_folder)
    store = stores.FolderStore(tmp_path, spans_hosts=True)
    assert store.get("alarm") is None
    stores.FolderStore(tmp_path).put("alarm", True)
    assert store.get("alarm") is True
