"""Overflows in calls that get no gradient, and tensors that were never initialized."""

import pytest

from precision import DIGEST

VALIDATED = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

        def forward(self, x):
            h = self.stem(x)
            return self.head(h * h)  # squares

    model = Model()
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(4):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(16, 8)).float().square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step == {after}:
            with torch.{mode}(), torch.autocast("cpu", torch.float16):
                print(model(torch.randn(16, 8) * {gain}).nan_to_num(0, 0, 0).mean().item())
"""


@pytest.mark.parametrize(("after", "mode"), [(1, "no_grad"), (3, "inference_mode")])
def test_an_overflow_in_validation_has_its_line_though_the_script_replaces_it(train, after, mode):
    script = VALIDATED.format(after=after, mode=mode, gain=1000) + DIGEST
    run = train(script)
    (found,) = run.findings
    assert (found["kind"], found["line"]) == ("hidden-overflow", run.line_of("# squares"))
    assert run.stdout == train(script, None).stdout


def test_a_call_that_cannot_be_replayed_is_traced_the_next_time(train):
    script = VALIDATED.format(after="step", mode="no_grad", gain=1000)
    run = train(script.replace("h = self.stem(x)", "h = self.stem(x); open('log', 'a').close()"))
    assert [found["line"] for found in run.findings] == [run.line_of("# squares")]


def test_nan_that_marks_missing_data_is_no_fault(train):
    gain = "torch.where(torch.rand(16, 1) < 0.5, torch.nan, 1.0)"
    run = train(VALIDATED.format(after=1, mode="no_grad", gain=gain))
    assert run.findings == []


EMPTY = """
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("rates", torch.ones(8), persistent=False)

        def forward(self, x):
            return super().forward(x * self.rates.nan_to_num().clamp(-1, 1))

    with torch.device("meta"):
        model = Model()
    model.to_empty(device="cpu")
    model.weight.data.normal_()
    model.bias.data.zero_()
    {more}
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)
    model(torch.randn(4, 8)).sum().backward()
    opt.step()
"""


def test_a_buffer_that_to_empty_left_is_named(train):
    run = train(EMPTY.format(more=""))
    (found,) = run.findings
    assert (found["kind"], found["module"]) == ("uninitialized", "rates")
    assert found["line"] == run.line_of("to_empty")
    assert train(EMPTY.format(more="model.rates.data.copy_(torch.rand(8))")).findings == []
