"""Stops, and a layer's tensors, over a real socket."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import torch

from editor import Editor
from trainer import FIXTURES, wait_for

CASE = FIXTURES / "cases" / "steady_overflow.py"

ENDLESS = """
    import os
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    while not os.path.exists("stop"):
        opt.zero_grad()
        model(torch.randn(ROWS, 4)).square().mean().backward()
        opt.step()  # update
"""


def stopped_at_fault(start):
    run = start(CASE, ["--wait"])
    editor = Editor.attach(run)
    return run, editor, editor.next_event("stopped", reason="fault")


def test_it_stops_once_at_the_origin_and_changes_nothing(start, train):
    run, editor, stop = stopped_at_fault(start)
    assert stop["step"] == run.first_bad_loss
    assert [(frame.get("module"), frame["line"]) for frame in stop["frames"]] == [
        ("blocks.2.down", 19),
        ("blocks.2", 19),
        ("", 33),
        (None, 43),
    ] + [(None, frame["line"]) for frame in stop["frames"][4:]]  # the test's own launcher

    tensors, metadata = editor.tensors("Model", "blocks.2.down")
    assert metadata["step"] == str(stop["step"])
    assert tensors["input"].isfinite().all()
    assert torch.equal(tensors["output"], tensors["input"] @ tensors["weight"].half().t())
    assert torch.equal(tensors["output"].isinf(), tensors["output.fp32"].abs() > 65519)
    assert tensors["output"].isinf().any()

    editor.call("continue")
    editor.next_event("end")
    assert [e["reason"] for e in editor.events if e["type"] == "stopped"] == ["entry", "fault"]
    assert editor.events == run.finish().events()
    assert run.stdout == train(CASE, None).stdout


def test_a_stop_ends_when_its_last_debugger_has_gone(start):
    run, first, _ = stopped_at_fault(start)
    second, watcher = Editor.attach(run), Editor.attach(run, breakpoints=False)
    first.socket.close_socket()
    assert second.tensors("Model", "head")[1]["step"] == str(run.first_bad_loss)
    second.socket.close_socket()
    watcher.next_event("stopped", reason="fault")
    assert watcher.next_event("resumed")["reason"] == "detached"
    assert run.finish().exit_code == 0


def test_ctrl_c_while_waiting_is_recorded_as_an_interrupt(start):
    run = start(CASE, ["--wait"])
    wait_for(lambda: run.events("stopped"))
    os.kill(run.process.pid, signal.SIGINT)
    assert [event["exitCode"] for event in run.finish().events("end")] == [130]
    assert run.events("gap") == []


def test_on_fault_pause_waits_for_an_editor_but_not_for_ever(start, train):
    impatient = train(CASE, ["--on-fault", "pause", "--pause-timeout", "0.1"])
    assert [event["reason"] for event in impatient.events("resumed")] == ["timeout"]

    run = start(CASE, ["--on-fault", "pause"])
    editor = Editor.attach(run, breakpoints=False)
    assert editor.next_event("stopped")["step"] == run.first_bad_loss
    editor.call("continue")
    assert run.finish().exit_code == 0


def test_a_layers_tensors_come_from_one_step_running_or_paused(start):
    run = start(ENDLESS.replace("ROWS", "6"))
    editor = Editor.attach(run)
    editor.next_event("step")

    def check_layer():
        tensors, metadata = editor.tensors("Sequential", "2")
        output = tensors["input"] @ tensors["weight"].t() + tensors["bias"]
        torch.testing.assert_close(tensors["output"], output)
        torch.testing.assert_close(tensors["output.grad"], output / 3)
        torch.testing.assert_close(tensors["weight.grad"], output.t() / 3 @ tensors["input"])
        return int(metadata["step"])

    running = check_layer()
    editor.call("pause")
    stop = editor.next_event("stopped", reason="pause")
    assert running < check_layer() == stop["step"] == run.events("layers")[-1]["step"]
    assert stop["frames"][0]["line"] == run.line_of("# update")
    refusal = editor.call("tensors", model="Sequential", module="nowhere")
    assert refusal["error"]["data"]["code"] == "unknown-layer"


def test_a_large_tensor_is_sampled_and_says_so(start):
    run = start(
        ENDLESS.replace("ROWS", "2_200_000").replace("Dropout", "Identity"), ["--no-audits"]
    )
    editor = Editor.attach(run)
    editor.next_event("step")
    tensors, metadata = editor.tensors("Sequential", "0")
    assert tensors["input"].shape == (2_200_000, 4)
    assert tensors["output"].numel() <= 2**24
    assert "of 2,200,000 rows" in metadata["note:output"]


def test_an_editor_that_stops_reading_does_not_hold_the_trainer(start):
    run = start(ENDLESS.replace("ROWS", "500_000").replace("Dropout", "Identity"))
    endpoint = json.loads(run.endpoint_file.read_text())
    deaf = Editor(endpoint["url"], endpoint["token"], max_queue=1)
    deaf.call("hello", protocol=1)
    watcher = Editor.attach(run, breakpoints=False)
    watcher.next_event("step")
    params = {"model": "Sequential", "module": "0"}
    deaf.socket.send(json.dumps({"id": 1, "method": "tensors", "params": params}))
    watcher.next_event("step", step=len(run.events("step")) + 4)
    (run.folder / "stop").touch()
    assert run.finish().exit_code == 0


def test_two_editors_keep_their_own_breakpoints_and_either_may_step(start):
    run = start(ENDLESS.replace("ROWS", "6"), ["--wait"])
    first = Editor.attach(run, [{"on": "layer", "layer": "0"}])
    assert first.next_event("stopped", reason="breakpoint")["step"] == 0
    second = Editor.attach(run, [{"on": "layer", "layer": "2"}])
    assert second.ask("stop")["hits"] == []

    with ThreadPoolExecutor() as pool:
        lists = list(pool.map(lambda editor: editor.ask("calls", root=0), [first, second]))
    assert lists[0] == lists[1]
    first.ask("step")
    second.next_event("stopped", step=1)
    hit = [[it["at"]["module"] for it in editor.ask("stop")["hits"]] for editor in (first, second)]
    assert hit == [["0"], ["2"]]

    first.socket.close_socket()
    for step in range(2, 50):  # The probe may see the socket close only after a step has begun.
        second.ask("continue")
        if (module := second.next_event("stopped", step=step)["frames"][0]["module"]) != "0":
            break
    assert module == "2"
    second.socket.close_socket()
    (run.folder / "stop").touch()
    assert run.finish().exit_code == 0
    assert run.events("resumed")[-1]["reason"] == "detached"


def test_a_reentrant_checkpoint_keeps_its_lines_and_says_what_it_hides(start):
    script = """
        from torch.utils.checkpoint import checkpoint
        class Model(nn.Sequential):
            def forward(self, x):
                return checkpoint(self[1], self[0](x), use_reentrant=True)  # checkpoint
        model = Model(nn.Linear(2, 2), nn.Linear(2, 1))
        model(torch.randn(3, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    run = start(script, ["--wait"])
    gradient = {"type": "tensor", "path": ["grad"], "slices": []}
    left = {"type": "statistic", "name": "absmax", "of": gradient}
    tree = {"type": "binary", "op": ">", "left": left, "right": {"type": "number", "value": 0}}
    editor = Editor.attach(run, [{"on": "layer", "layer": n, "condition": tree} for n in "01"])
    editor.next_event("stopped", reason="breakpoint")
    inner = editor.ask("calls", root=0)["calls"][-1]
    assert (inner["line"], inner["outputGradient"]["max"]) == (run.line_of("# checkpoint"), 1)
    assert editor.statuses[0]["verified"]
    assert "use_reentrant=False" in editor.statuses[1]["message"]


def test_a_stop_outlasts_a_broken_link_only_for_its_grace(start):
    run, editor, _ = stopped_at_fault(start)
    editor.ask("setBreakpoints", breakpoints=[], graceSeconds=0.2)
    editor.socket.close_socket()
    assert run.finish().events("resumed")[-1]["reason"] == "detached"


def test_a_malformed_tree_is_refused_and_the_run_goes_on(start):
    run = start(ENDLESS.replace("ROWS", "6"), ["--wait"])
    unknown = {"type": "call", "name": "exit"}
    pathless = {"type": "statistic", "name": "max", "of": {}}
    layers = [{"on": "layer", "layer": "0", "condition": tree} for tree in (unknown, pathless)]
    editor = Editor.attach(run, [*layers, {"on": "layer", "layer": "2"}])
    editor.next_event("stopped", reason="breakpoint")
    assert "does not know" in editor.refusal("evaluate", expression=unknown, at={})
    assert "still stopped" in editor.refusal("evaluate", expression=pathless, at={})
    assert "no copy" in editor.refusal("source", file=str(run.folder / "stdout"))
    assert [editor.statuses[number]["verified"] for number in range(3)] == [False, False, True]
    editor.ask("leave")
    editor.next_event("step", step=3)
    assert run.events("gap") == []


def test_the_trainers_state_is_listed_and_read_by_range(start):
    editor = Editor.attach(start(ENDLESS.replace("ROWS", "6")))
    editor.next_event("step")
    editor.call("pause")
    editor.next_event("stopped")
    editor.downloaded = bytearray()
    assert editor.ask("state")["step"] >= 0
    listed = json.loads(editor.downloaded)["tensors"]
    assert {"name": "2.bias", "dtype": "float32"}.items() <= listed[3].items()
    bias = editor.tensors("Sequential", "2")[0]["bias"]
    editor.downloaded = bytearray()
    editor.ask("stateBytes", tensor="2.bias", offset=0, length=4)
    assert editor.downloaded == bias[0].numpy().tobytes()
    assert editor.refusal("stateBytes", tensor="2.bias", offset=-4, length=4)
