"""What an editor can do at a stop in a model that is spread over ranks."""

import pytest
import torch

from editor import Editor
from ranks import ranks_of
from sharded import job
from trainer import wait_for

# On step 3, the last rank's part of `layers.1` overflows float16, though its result would fit.
OVERFLOWS = """
class Squares(Layer):
    def forward(self, x, divisor, gain):
        hidden = self.up(self.norm(x)) * (1 if divisor else 1000)
        return x + self.down((hidden * hidden).add(1).log())

class Mixed(Net):
    def forward(self, *args):
        with torch.autocast("cpu", torch.float16):
            return super().forward(*args)

model = Mixed(Squares)
{}
run(model, "forward", dist.get_world_size() - 1, replica=0, check=float)
"""
LAYOUTS = {
    "fsdp2": ("fsdp2(model)", 2),
    "fsdp1": ("model = fsdp1(model)", 2),
    "tensor": ("tensor_parallel(model, mesh_of(2))", 2),
    "fsdp2-sequence": (
        "mesh = mesh_of(2, 2); fsdp2(sequence_parallel(model, mesh['tp']), mesh['dp'])",
        4,
    ),
}


def stopped(start, layout):
    """Returns the job, and an editor of the rank where the fault began, once it has stopped."""
    make, count = LAYOUTS[layout]
    run = start(job(OVERFLOWS.format(make), count), ["--on-fault", "pause", "--no-audits"])
    wait_for(lambda: sum(bool(it.events("stopped")) for it in ranks_of(run)) == count)
    return run, Editor.attach(ranks_of(run)[-1], breakpoints=False)


def tensor(*path):
    return {"type": "tensor", "path": list(path), "slices": []}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stepping_what_if_and_a_layers_products(start, layout):
    run, editor = stopped(start, layout)
    calls = editor.ask("calls", root=0)["calls"]
    bad = [it["module"] for it in calls if any(t["inf"] or t["nan"] for t in it["outputs"])]
    assert bad[:3] == ["", "layers.1", "layers.1.down"]

    at = {"model": "Mixed", "module": "layers.1.down"}
    assert editor.ask("evaluate", expression=tensor("input"), at=at)["tensor"]["inf"] > 0

    verdict = editor.ask("whatIf", dtype="float32")
    assert verdict["verdict"] == "precision", verdict
    assert [it["module"] for it in verdict["layers"]] == ["layers.1"]

    tensors, _ = editor.tensors("Mixed", "layers.0.up")
    x, weight = (tensors[f"product.0.{role}"].float() for role in ("input", "weight"))
    assert weight.shape == (32 if layout in ("fsdp2", "fsdp1") else 16, 16)
    offsets = tensors["output"].float().flatten(0, 1) - x @ weight.T  # Each row is the bias.
    torch.testing.assert_close(offsets, offsets[:1].expand_as(offsets), atol=0.01, rtol=0)

    editor.ask("continue")
    assert run.finish().exit_code == 0, run.stderr
    assert "turned off" not in run.stderr


def test_a_stopped_sharded_step_has_the_profile_of_the_whole_model(start):
    """The replicated model gets the same batch and the same bfloat16 weights."""
    policy = "MixedPrecisionPolicy(torch.bfloat16, torch.float32)"
    profiles = []
    for make in (f"fsdp2(Net(), mp_policy={policy})", "DDP(Net().bfloat16())"):
        body = f"while not os.path.exists('go'): time.sleep(0.02)\nrun({make}, None, 0)"
        run = start(job(body), ["--no-audits"])
        wait_for(lambda run=run: len(ranks_of(run)) == 2)
        editors = [Editor.attach(it, [{"on": "layer", "layer": "head"}]) for it in ranks_of(run)]
        (run.folder / "go").touch()
        editors[1].next_event("stopped", reason="breakpoint")
        assert editors[1].ask("profileStop") == {"step": 0}
        profiles.append(editors[1].next_event("profile"))
        for editor in editors:
            editor.ask("leave")
        assert run.finish().exit_code == 0, run.stderr
    sharded, whole = profiles
    assert sharded["error"] == pytest.approx(whole["error"], rel=1e-3)
    assert {it["line"] for it in sharded["lines"]} == {it["line"] for it in whole["lines"]} != set()
