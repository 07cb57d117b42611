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
