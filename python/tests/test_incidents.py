"""Real processes fail in real ways, and the report says what was done to them."""

import os
import signal
import subprocess
import sys

import pytest

from attempts import Job, at, gist, loop, report_of
from ranks import workers
from trainer import FIXTURES, HANG_SECONDS, wait_for

# As on a rank of a large job.
THIN = "\nimport tampering; tampering.record_as_in_a_large_job()\n"


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()


@pytest.mark.parametrize(
    ("point", "action", "kind", "exit_code"),
    [
        ("between", "kill()", "killed", -signal.SIGKILL),
        ("optimizer", "kill()", "killed", -signal.SIGKILL),
        ("forward", "raise ValueError('boom')", "exception", 1),
        ("optimizer", "torch.empty(1 << 60, dtype=torch.uint8)", "out-of-memory", 1),
        ("backward", "signal.raise_signal(signal.SIGTERM)", "signal", -signal.SIGTERM),
        ("forward", "os.abort()", "crash", -signal.SIGABRT),
        ("between", "os._exit(7)", "exit", 7),
    ],
)
def test_a_rank_fails_and_the_job_restarts(job, point, action, kind, exit_code):
    assert job.run(loop(at(point, 13, action, rank=1)), ranks=2)[1] == exit_code
    assert gist(job.incident()) == (kind, 1, 13, 0, False)

    assert job.run(ranks=2) == [0, 0]
    report = job.report()
    (incident,) = report["incidents"]
    assert gist(incident) == (kind, 1, 13, 3, True)
    assert incident["phase"] == point
    assert incident.get("line") == (None if kind == "killed" else job.line_of("# trouble"))
    assert 0 < report["goodput"]["fraction"] < 1
    assert report["findings"] == []


def test_failures_in_a_row_are_incidents_of_their_own(job):
    script = loop("""
        def trouble(point, step):
            if (attempt, point, step) in [(0, "forward", 8), (1, "start", 0), (2, "forward", 5)]:
                kill()
            if (attempt, point, step) == (3, "between", 17):
                sys.exit("no more data")
    """)
    for _ in range(5):
        job.run(script)
    assert [gist(incident) for incident in job.report()["incidents"]] == [
        ("killed", 0, 8, 3, True),
        ("killed", 0, 5, 0, True),
        ("killed", 0, 5, 0, True),
        ("exit", 0, 17, 2, True),
    ]


def test_a_restart_with_no_checkpoint_loses_every_step(job):
    job.run(loop(at("between", 4, "kill()")))
    job.run()
    assert gist(job.incident()) == ("killed", 0, 4, 4, True)


def test_a_kill_loses_no_step_that_thinning_left_out(job):
    job.run(loop(THIN + "STEPS = SAVE_EVERY = 400" + at("forward", 303, "kill()")))
    assert job.events("step")[-1]["step"] < 302
    report = job.report()
    assert report["incidents"][0]["step"] == 303
    assert report["processes"][0]["lastStep"] == 302


def test_the_steps_around_a_finding_and_before_a_failure_are_not_thinned(job):
    trouble = """
def trouble(point, step):
    if (point, step) == ("between", 150):
        model[0].bias.data.fill_(torch.nan)
    assert step < 350
"""
    job.run(loop(THIN + "STEPS = SAVE_EVERY = 400" + trouble))
    late = [step for event in job.events("backfill") for step in event["steps"]]
    steps = sorted(event["step"] for event in job.events("step") + late)
    assert len(set(steps)) == len(steps) < 300
    assert {*range(150 - 64, 150 + 64), *range(350 - 64, 350)} <= set(steps)


def test_the_scripts_own_handler_works_as_it_did(job):
    script = loop(
        """
def leave(number, frame):
    save(step)
    sys.exit(0)
assert signal.signal(signal.SIGTERM, leave) == signal.SIG_DFL
assert signal.getsignal(signal.SIGTERM) is leave
assert signal.signal(signal.SIGTERM, leave) is leave
"""
        + at("between", 7, "kill(signal.SIGTERM); time.sleep(99)")
    )
    assert job.run(script) == job.run() == [0]
    assert gist(job.incident()) == ("signal", 0, 7, 0, True)


def test_what_a_handler_raises_inside_the_probe_reaches_the_script(job):
    script = loop("""
        import tampering
        def refuse(number, frame):
            raise TimeoutError("preempted")
        signal.signal(signal.SIGTERM, refuse)
        tampering.signal_inside_the_probe(signal.SIGTERM)
    """)
    assert job.run(script) == [1]
    assert job.incident()["cause"] == "rank 0 got SIGTERM and raised TimeoutError: preempted"


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_a_signal_that_the_script_survives_is_no_incident(job, handler):
    setup = f"signal.signal(signal.SIGTERM, {handler})"
    assert job.run(loop(setup + at("between", 7, "kill(signal.SIGTERM)"))) == [0]
    assert job.report()["incidents"] == []


def test_a_forked_workers_death_is_not_the_trainers(job):
    worker = "os.waitpid(os.fork() or kill(signal.SIGTERM) or time.sleep(99), 0); kill()"
    job.run(loop(at("between", 7, worker)))
    assert job.incident()["kind"] == "killed"


@pytest.mark.parametrize("point", ["between", "backward"])
def test_a_hang_is_blamed_on_the_rank_that_the_others_waited_for(job, point):
    job.run(loop("TIMEOUT = 100 if attempt else 6" + at(point, 13, "time.sleep(99)", 1)), ranks=3)
    job.run(ranks=3)
    incident = job.incident()
    assert gist(incident) == ("hang", 1, 13, 3, True)
    assert (incident["phase"], incident["line"]) == (point, job.line_of("# trouble"))
    assert incident["downtimeSeconds"] > 5


def test_a_rank_that_is_late_is_a_straggler_while_it_lasts_and_after(job):
    wait = "[time.sleep(0.05) for _ in iter(lambda: os.path.exists('../go'), True)]"
    job.start(loop(at("backward", 13, wait, rank=1)), ranks=2)
    (live,) = wait_for(lambda: list(job.run_dir.glob("*.jsonl")) and job.report()["incidents"])
    assert (live["rank"], live["step"], live["recovered"]) == (1, 13, False)
    (job.folder / "go").touch()
    assert job.finish() == [0, 0]
    assert gist(job.incident()) == ("straggler", 1, 13, 0, True)
    assert job.incident()["phase"] == "backward"


@pytest.mark.parametrize("point", ["between", "backward"])
def test_a_rank_that_is_late_on_every_step_is_a_straggler(job, point):
    script = loop(f"""
        def trouble(point, step):
            if (rank, point) == (1, {point!r}) and step >= 9:
                time.sleep(0.5)
    """)
    job.run(script, ranks=2)
    incident = job.incident()
    assert (gist(incident), incident["phase"]) == (("straggler", 1, 9, 0, True), point)


def test_a_rank_that_is_late_after_backward_is_named_and_not_those_that_wait(job):
    script = loop("""
        model.register_buffer("seen", torch.zeros(1))  # rank 1 waits for its broadcast
        take_step = scaler.step
        def log_and_step(optimizer):
            time.sleep(0.5 * (rank == 0 and step >= 9))
            take_step(optimizer)
        scaler.step = log_and_step
    """)
    job.run(script, ranks=2)
    assert gist(job.incident()) == ("straggler", 0, 9, 0, True)


def test_long_evaluations_saves_and_planned_waits_are_no_incidents(job):
    script = loop("""
        class SlowToSave:
            def __reduce__(self):
                time.sleep(3.5)
                return int, ()

        def trouble(point, step):
            if (rank, point, step) == (0, "between", 6):
                with torch.no_grad():
                    model(torch.ones(4))
                time.sleep(3.5)
            if (rank, point, step) == (0, "between", 12):
                torch.save(SlowToSave(), "slow.pt")
            if (point, step) == ("between", 18):
                time.sleep(3.5 * (rank == 0))
                dist.barrier()
    """)
    assert job.run(script, ranks=2) == [0, 0]
    assert {stall["step"] for stall in job.events("stall")} >= {6, 12, 18}
    report = job.report()
    assert (report["incidents"], report["findings"], report["goodput"]["fraction"]) == ([], [], 1)


def test_the_probes_own_work_excuses_no_stall_but_its_own(train):
    script = """
        import time, tampering
        measuring, waiting = {4: 2.1, 8: 1.7}, {12: 2.1}
        tampering.slow_down_measuring(lambda: measuring.pop(step, 0))
        tampering.slow_down_the_device(lambda: waiting.pop(step, 0))
        model = nn.Linear(4, 4)
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)
        opt.register_step_pre_hook(lambda *_: time.sleep(2.6 * (step == 8)))
        for step in range(14):
            model(torch.ones(4)).sum().backward()
            opt.step()
    """
    ended = [it for it in train(script).events("stall") if it.get("ended") and it["step"] >= 4]
    assert {it["step"]: it.get("excused") for it in ended} == {4: True, 8: None, 12: None}


def test_a_disk_that_stays_full_does_not_look_like_a_kill(job):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    assert job.run(loop(f"{limit}; STEPS, SAVE_EVERY = 300, 999")) == [0]
    report = job.report()
    assert (report["incidents"], report["processes"][0]["finishedSteps"]) == ([], 300)
    assert [gap["part"] for gap in report["gaps"]] == ["record"]


def test_a_disk_that_gets_room_again_loses_only_metrics(job):
    script = loop("""
        import resource
        STEPS, SAVE_EVERY = 300, 999
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, most))
        def trouble(point, step):
            if (point, step) == ("between", 250):
                model[0].bias.data.fill_(torch.nan)
            if (point, step) == ("between", 290):
                resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    """)
    assert job.run(script) == [0]
    report = job.report()
    assert "Cannot write" in job.stderr
    assert (report["problems"], report["processes"][0]["status"]) == ([], "finished")
    assert [finding["step"] for finding in report["findings"]] == [250]


def test_a_run_folder_that_cannot_be_written_stops_no_rank(job):
    if os.geteuid() == 0:  # whom permissions do not stop
        job.run_dir = job.script / "run"
    else:
        job.run_dir.mkdir(mode=0o555)
    job.start(loop(""), ranks=2)
    for process in job.processes:
        process.join(HANG_SECONDS)
    assert [process.exitcode for process in job.processes] == [0, 0]
    assert job.stderr.count("Cannot write") == 2


def test_a_clock_that_is_set_back_moves_no_event(job):
    job.run(loop(at("between", 7, "time.time = lambda real=time.time: real() - 3600")))
    times = [event["time"] for event in job.events("step")]
    assert times == sorted(times)


def test_the_torchrun_example(tmp_path):
    example = FIXTURES.parents[1] / "examples" / "torchrun_restart" / "run.py"
    flags = ["--steps=30", "--save-every=8", "--kill-rank=0", "--kill-step=21"]
    command = [sys.executable, example, "--dir", tmp_path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torchrun restarted 2 ranks" in done.stdout
    report = report_of(tmp_path)
    (incident,) = report["incidents"]
    assert gist(incident) == ("killed", 0, 21, 5, True)
    assert (incident["verification"]["outcome"], report["findings"]) == ("same", [])


def test_a_spawned_workers_failure_is_not_its_launchers(train):
    body = """
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        fit(DDP(model), opt, range(9), before=lambda step: 1 / ((rank, step) != (1, 4)))
    """
    (incident,) = report_of(train(workers(body), exit_code=1).run_dir)["incidents"]
    assert gist(incident) == ("exception", 1, 4, 0, False)
    assert "ZeroDivisionError" in incident["cause"]
