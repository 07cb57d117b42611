"""A stop holds all ranks or none, and one rank's address leads to the others."""

import json
import socket

import pytest
from websockets.exceptions import InvalidStatus

from editor import Editor
from ranks import ranks_of, workers
from trainer import wait_for

# It trains until the test makes the file "stop", and fails on the step after it makes "fail".
UNTIL_TOLD = """
    model = DDP(model)
    opt = torch.optim.AdamW(model.parameters())
    while True:
        told = torch.tensor([os.path.exists("stop"), os.path.exists("fail")], dtype=torch.float)
        dist.all_reduce(told)
        if told[0]: break
        fit(model, opt, range(1), gain=lambda _: float(not (told[1] and rank == 1)))
"""


def running(start, count=2, **options):
    run = start(workers(UNTIL_TOLD, count, **options))
    wait_for(lambda: sum(bool(rank.events("step")) for rank in ranks_of(run)) == count)
    return run


def stops(run, count):
    """Each rank's latest stop, once all have made that many."""
    wait_for(lambda: all(len(rank.events("stopped")) == count for rank in ranks_of(run)))
    return [(e["reason"], e["step"]) for rank in ranks_of(run) for e in rank.events("stopped")[-1:]]


def finish(run):
    (run.folder / "stop").touch()
    assert run.finish().exit_code == 0, run.stderr
    assert "turned off" not in run.stderr


def test_pausing_one_rank_holds_all_on_one_step_and_stepping_moves_all_by_one(start):
    run = running(start, 3)
    editor = Editor.attach(ranks_of(run)[2])
    editor.call("pause")
    step = editor.next_event("stopped")["step"]
    assert stops(run, 1) == [("peer", step), ("peer", step), ("pause", step)]
    for count in (2, 3):
        editor.call("step")
        assert [at for _, at in stops(run, count)] == [step + count - 1] * 3
    # Any rank's editor lets all go on.
    Editor.attach(ranks_of(run)[0]).call("continue")
    finish(run)


def test_a_breakpoint_on_one_rank_holds_all_before_the_update(start):
    run = running(start)
    editor = Editor.attach(ranks_of(run)[1])
    (run.folder / "fail").touch()
    step = editor.next_event("stopped")["step"]
    assert stops(run, 1) == [("peer", step), ("fault", step)]
    weights, _ = Editor.attach(ranks_of(run)[0], breakpoints=False).tensors("Model", "head")
    assert weights["weight"].isfinite().all()
    assert not weights["weight.grad"].isfinite().all()
    editor.call("continue")
    finish(run)


def test_a_layer_breakpoint_on_one_rank_holds_all_before_the_same_update(start):
    run = running(start, 3)
    layer = {"on": "layer", "layer": "head"}
    editor = Editor.attach(ranks_of(run)[1], [layer])
    others = [Editor.attach(ranks_of(run)[rank], breakpoints=False) for rank in (0, 2)]
    for count in (1, 2, 3):
        step = editor.next_event("stopped")["step"]
        assert stops(run, count) == [("peer", step), ("breakpoint", step), ("peer", step)]
        weights = [it.tensors("Model", "head")[0]["weight"] for it in (editor, *others)]
        assert all(weight.equal(weights[0]) for weight in weights)
        if count == 3:
            editor.ask("setBreakpoints", breakpoints=[])
        editor.call("continue")
    finish(run)


def test_a_rank_that_has_passed_the_update_shows_as_held_and_can_step(start):
    body = """
    import tampering; tampering.stop_as_in_a_large_job()
    while not os.path.exists("attached"): time.sleep(0.01)
    model = DDP(model)
    opt = torch.optim.AdamW(model.parameters())
    for step in range(2):
        opt.zero_grad(); model(torch.randn(4, 8)).sum().backward()
        while (rank, step) == (1, 0) and not os.path.exists("passed"): time.sleep(0.01)
        opt.step()
        open("passed", "w").close()
        dist.barrier()  # waits
    """
    run = start(workers(body))
    wait_for(lambda: len(ranks_of(run)) == 2)
    breakpoints = [False, [{"on": "layer", "layer": "head"}]]
    editors = list(map(Editor.attach, ranks_of(run), breakpoints))
    (run.folder / "attached").touch()
    held = editors[0].next_event("stopped", reason="peer")
    assert (held["step"], held["frames"][0]["line"]) == (0, run.line_of("# waits"))
    assert "tensors are unavailable" in editors[0].refusal("tensors", model="Model", module="head")
    editors[0].call("step")
    assert editors[0].next_event("stopped", reason="pause")["step"] == 1
    assert editors[1].next_event("stopped", step=1)["reason"] == "breakpoint"
    assert editors[0].tensors("Model", "head")[0]["weight"].shape == (3, 8)
    editors[1].call("continue")
    finish(run)


def test_a_stop_ends_before_the_shortest_collective_timeout(start):
    hasty = "dist.barrier(); dist.new_group(timeout=datetime.timedelta(seconds=4))"
    body = f"\n    {hasty}{UNTIL_TOLD}"
    run = start(workers(body, timeout=3600))
    wait_for(lambda: sum(bool(rank.events("step")) for rank in ranks_of(run)) == 2)
    editor = Editor.attach(ranks_of(run)[0])
    editor.call("pause")
    editor.next_event("resumed")
    finish(run)
    assert "timeout" in [rank.events("resumed")[0]["reason"] for rank in ranks_of(run)]


def test_one_address_leads_to_every_rank(start):
    run = running(start)
    first, second = ranks_of(run)
    url, token = map(json.loads(first.endpoint_file.read_text()).get, ("url", "token"))
    listed = Editor(f"{url}/ranks", token).call("ranks")["result"]["ranks"]
    assert {"process": second.start["process"], "isLive": True} in listed
    with pytest.raises(InvalidStatus):
        Editor(f"{url}/{second.start['process']}", "another-token")

    editor = Editor(f"{url}/{second.start['process']}", token)
    assert editor.call("hello", protocol=1)["result"]["process"] == second.start["process"]
    assert editor.tensors("Model", "head")[0]["weight"].shape == (3, 8)

    # As if it were on another host, with only the folder in common.
    endpoint = json.loads(second.endpoint_file.read_text())
    second.endpoint_file.write_text(json.dumps({**endpoint, "host": f"not-{socket.gethostname()}"}))
    reader = Editor(f"{url}/{second.start['process']}", token)
    reader.call("hello", protocol=1)
    reader.call("subscribe", **{"from": 0})
    assert reader.next_event("start")["rank"] == 1
    assert reader.call("state")["error"]["data"]["code"] == "other-host"
    finish(run)
    assert reader.next_event("end")["exitCode"] == 0
