"""A rank that is aborted in the first steps, before any step has been timed."""

import linecache
import signal

import pytest

from attempts import Job, loop

# NCCL's watchdog aborts a rank whose collective has timed out.
ABORT = "__import__('threading').Timer(11.5, os.abort).start()"


@pytest.mark.parametrize(("step", "culprit", "kind"), [(0, 1, "hang"), (1, 0, "crash")])
def test_an_abort_in_the_first_steps_is_blamed_on_the_rank_that_stood_still(
    tmp_path, step, culprit, kind
):
    job = Job(tmp_path)
    script = loop(f"""
        def trouble(point, step):
            if (point, step, rank) == ("between", {step}, 0):
                {ABORT}
            if (point, step, rank) == ("forward", {step}, {culprit}):
                time.sleep(99)  # trouble
    """)
    assert job.run(script, ranks=2)[0] == -signal.SIGABRT
    incident = job.incident()
    assert (incident["kind"], incident["rank"], incident["step"]) == (kind, culprit, step)
    assert incident["line"] == job.line_of("# trouble")


def test_a_stall_is_placed_where_most_of_it_was_spent(train):
    script = """
        import time
        model = nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(12):
            model(torch.randn(8, 4)).sum().backward()
            opt.step()
            time.sleep(6 * (step == 9))  # most
            time.sleep(0.8 * (step == 9))
    """
    (stall,) = [it for it in train(script).events("stall") if it.get("ended") and it["step"] == 10]
    assert linecache.getline(stall["file"], stall["line"]).endswith("# most\n")
