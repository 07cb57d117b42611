"""A graph too deep for nested deallocation is freed under the probe, as it is without it."""

import pytest

# A stack of 1 MiB in place of 8 lets a graph of an eighth of the depth show a fault.
UNROLLED = """
    from resource import RLIMIT_STACK, setrlimit
    setrlimit(RLIMIT_STACK, (1 << 20, 1 << 20))

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((4,), 0.5))

        def forward(self, state):
            return state + 1e-3 * self.weight

    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = Cell()

        def forward(self, state, divisor=1.0, gain=1.0):
            state = (self.cell(state) * gain).sqrt()  # backward
            for _ in range(8000):
                state = {inner}
            return state / divisor  # forward

    model = Unrolled()
    opt = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(3):
        state = torch.ones(4)
        with torch.autocast("cpu"):
            {outer}
        loss = state.mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        print(loss.item())
        del state, loss
"""
LAYERS, OPERATIONS, ONCE = "self.cell(state)", "state + 1e-3", "state = model(state)"


@pytest.mark.parametrize(
    ("inner", "outer", "flags"),
    [
        (LAYERS, ONCE, []),
        (OPERATIONS, ONCE, ["--profile-at", "1"]),
        (LAYERS, "for _ in range(8000): state = model.cell(state)", []),
        (LAYERS, "for _ in range(8000): state = model.cell(state)", ["--no-audits"]),
        (LAYERS, f"model(state); {ONCE}", []),  # The first graph gets no backward pass.
    ],
)
def test_a_deep_graph_trains_the_same(train, inner, outer, flags):
    script = UNROLLED.format(inner=inner, outer=outer)
    assert train(script, flags).stdout == train(script, None).stdout


@pytest.mark.parametrize(("phase", "factor"), [("forward", "divisor"), ("backward", "gain")])
def test_a_fault_in_a_deep_graph_gets_its_line(train, phase, factor):
    outer = f"state = model(state, {factor}=float(step != 2))"
    run = train(UNROLLED.format(inner=OPERATIONS, outer=outer), ["--no-audits"])
    assert [it["line"] for it in run.findings] == [run.line_of(f"# {phase}")]
