"""Which jobs in one folder are one run, and what happens when the folder goes away."""

import pytest

from attempts import Job, at, gist, loop, report_of

POISON = at("between", 12, "model[0].weight.data.fill_(float('nan'))")
FROM_SCRATCH = "\ndef load():\n    return 0\n"


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fresh_job_is_a_new_run_and_the_old_one_stays_readable(job, ranks):
    job.run(loop(FROM_SCRATCH + POISON), ranks)
    old = job.report()
    assert old["findings"]
    job.run(ranks=ranks)
    new = job.report()
    assert (new["findings"], new["incidents"], len(new["processes"])) == ([], [], ranks)
    assert [run["reported"] for run in new["runs"]] == [False, True]
    assert report_of(job.run_dir, "--run", "1")["findings"] == old["findings"]


def test_a_fresh_job_that_is_restarted_resumes_its_own_run(job):
    job.run(loop(POISON))
    (job.folder / "latest.pt").unlink()
    job.run(loop(at("between", 7, "kill()", attempts=(1,))))
    job.run()
    report = job.report()
    assert (report["findings"], len(report["runs"])) == ([], 2)
    assert [gist(it) for it in report["incidents"]] == [("killed", 0, 7, 2, True)]


@pytest.mark.parametrize(("requeues", "runs"), [("0", 2), ("1", 1)])
def test_a_slurm_job_goes_on_only_if_it_was_requeued(job, requeues, runs):
    script = loop(FROM_SCRATCH + at("between", 7, "kill()"))
    job.run(script, SLURM_JOB_ID="7")
    job.run(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=requeues)
    assert len(job.report()["runs"]) == runs


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_deleted_folder_gets_one_warning(job, ranks):
    delete = at("between", 3, "__import__('shutil').rmtree('../run', ignore_errors=True)")
    assert job.run(loop(delete), ranks) == [0] * ranks
    said = [line for line in job.stderr.splitlines() if line.startswith("[ulpscope]")]
    (warning,) = [line for line in said if "Recording this run" not in line]
    assert "was deleted or moved" in warning
