"""Subclasses of torch's tensors and scalers, which do not behave as their parents do."""

import pytest

from editor import Editor


def test_weights_that_cannot_be_read_are_a_gap(train):
    script = """
        from torch.testing._internal.two_tensor import TwoTensor
        model = nn.Linear(4, 1)
        model.weight = nn.Parameter(TwoTensor(torch.ones(1, 4), torch.ones(1, 4)))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(8, 4)).sum().backward()
        opt.step()
    """
    (gap,) = train(script).events("gap")
    assert "class TwoTensor are not checked" in gap["message"]


def test_a_scaler_with_its_own_scale_method(train):
    script = """
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
        model, scaler = nn.Linear(4, 1), ShardedGradScaler("cpu", init_scale=256.0)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = model(torch.randn(8, 4)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(opt)
        print(loss.item())
    """
    run = train(script)
    (step,) = run.events("step")
    assert (step["loss"], step["lossScale"]) == (float(run.stdout.split()[-1]), 256)


# The input, the output, the loss and every gradient are DTensors, which hold no memory themselves.
DTENSORS = """
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
    torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    model = distribute_module(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), mesh)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        x = distribute_tensor(torch.randn(2, 3, 4), mesh, [Replicate()]).requires_grad_()
        loss = (model(x) * (FACTOR if step == 2 else 1)).abs().sqrt().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.to_local().item())
"""


@pytest.mark.parametrize("factor", ["torch.inf", "0"])  # a bad loss, and only bad gradients
def test_a_step_made_of_dtensors(start, train, factor):
    script = DTENSORS.replace("FACTOR", factor)
    run = start(script, ["--wait"])
    editor = Editor.attach(run)
    assert editor.next_event("stopped", reason="fault")["step"] == 2
    assert editor.tensors("Sequential", "0")[0]["input"].shape == (2, 3, 4)
    editor.call("continue")
    assert (run.finish().exit_code, run.stdout) == (0, train(script, None).stdout)
    assert [step["loss"] for step in run.events("step")[:2]] == [
        *map(float, run.stdout.split()[:2])
    ]
    assert run.events("gap") == []


# Each makes `x` of a class that keeps its values inside, and says how to get a plain tensor back.
WRAPPED = {
    "jagged": """
        x = torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)
        plain = lambda it: it.values()
    """,
    "dtensor": """
        from torch.distributed.tensor import DTensor, distribute_module
        torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        x = DTensor.from_local(torch.randn(8, 4), mesh)
        distribute_module(model, mesh, output_fn=lambda _, output, __: output.to_local())
        plain = lambda it: it
    """,
}
WRAPPED_STEP = """
        class Model(nn.Linear):
            def forward(self, x):
                return FAULT

        model = nn.Sequential(Model(4, 4), nn.Linear(4, 2))
        SETUP
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        (plain(model(x)) - 1).square().mean().backward()
        opt.step()
"""


@pytest.mark.parametrize(
    ("wrapper", "fault", "kind"),
    [
        ("jagged", "(super().forward(x) * 1e4).exp()", "overflow"),
        ("jagged", "(super().forward(x) * 0.0).sqrt()", "singular-gradient"),
        ("dtensor", "(super().forward(x) * 1e4).exp()", "overflow"),
    ],
)
def test_a_nan_is_followed_through_a_wrapper(start, wrapper, fault, kind):
    run = start(WRAPPED_STEP.replace("FAULT", fault).replace("SETUP", WRAPPED[wrapper]), ["--wait"])
    editor = Editor.attach(run)
    editor.next_event("stopped", reason="fault")
    assert editor.ask("whatIf", dtype="float32")["verdict"] == "data-or-maths"
    assert "cannot hold a tensor of class" in editor.refusal("reproduction", at={}, withBatch=True)
    editor.call("continue")
    (finding,) = run.finish().findings
    assert (finding["kind"], finding["module"], finding["line"]) == (kind, "0", run.line_of(fault))


def test_a_scripted_layer_is_no_gap(train):
    script = """
        model = nn.Sequential(torch.jit.script(nn.Linear(4, 1)))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(8, 4)).sum().backward()
        opt.step()
    """
    run = train(script)
    assert (len(run.events("step")), run.events("gap")) == (1, [])
