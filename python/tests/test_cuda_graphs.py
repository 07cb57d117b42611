"""Steps that replay a CUDA graph. On a CPU, graphs_on_cpu.py imitates the graph."""

import math

import pytest

from compiling import FAULTS, places
from origins import BAD_STEP, script

SETUP = """
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
gain, loss_gain, graphs = torch.ones(()), torch.ones(()), []
inputs, labels = torch.zeros(16, 4), torch.zeros(16, dtype=torch.long)
losses = []

def passes():
    logits = model(inputs)
    loss = F.cross_entropy(logits, labels) / loss_gain  # loss
    loss.backward()
    losses[:] = [loss.detach()]

def whole():
    passes()
    opt.step()

def whole_and_zero():
    whole()
    opt.zero_grad()

def run(captured):
    if step < 2:
        opt.zero_grad()
        return [work() for work in {parts}]
    if not graphs:
        opt.zero_grad()
        for work in captured:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                work()
    for graph in graphs:
        graph.replay()
    for work in {parts}[len(captured):]:
        work()
"""
LOOP = """
inputs.copy_(x), labels.copy_(y), {gain}.fill_(when_bad(0, 1))
run({parts}[:{captured}])
print(losses[0].item())
"""
REPORT = "print([p.sum().item() for p in model.parameters()], torch.rand(1).item())"
# The parts of a step, and how many of them are captured, each in its own graph.
WAYS = {
    "forward and backward": ("[passes, opt.step]", 1),
    "the update apart": ("[passes, opt.step]", 2),
    "the whole step": ("[whole]", 1),
    "the whole step with zero_grad": ("[whole_and_zero]", 1),
}


def graphed(way, middle, gain="gain"):
    parts, captured = WAYS[way]
    loop = LOOP.format(parts=parts, captured=captured, gain=gain)
    source = script(middle, setup=SETUP.replace("{parts}", parts), loop=loop) + REPORT
    return source.replace("    opt.zero_grad()\n\n    inputs", "    inputs")


def check_steps(train, run, source):
    steps = run.events("step")
    assert [it["step"] for it in steps] == list(range(8))
    printed = list(map(float, run.stdout.split()[:BAD_STEP]))
    assert [it["loss"] for it in steps[:BAD_STEP]] == pytest.approx(printed)
    norms = [it.get("gradNorm") or it["unclippedGradNorm"] for it in steps[:BAD_STEP]]
    assert all(map(math.isfinite, norms))
    assert len(set(norms)) == BAD_STEP
    assert not any(gap.get("unwatched") for gap in run.events("gap"))
    assert run.stdout == train(source, None).stdout


@pytest.mark.parametrize(("way", "phase"), list(zip(WAYS, FAULTS, strict=False)))
def test_the_origin_is_found_before_the_update(train, way, phase):
    source = graphed(way, FAULTS[phase])
    run = train(source)
    assert [it[1:] for it in places(run)] == [(BAD_STEP, phase, "middle", run.line_of("# origin"))]
    check_steps(train, run, source)


def test_the_loss_code_in_a_graph_gets_its_line(train):
    run = train(graphed("forward and backward", "return self.fc(x)", gain="loss_gain"))
    assert places(run) == [("invalid-operation", BAD_STEP, "forward", None, run.line_of("# loss"))]


@pytest.mark.parametrize(("way", "phase"), list(zip([*WAYS][2:], FAULTS, strict=True)))
def test_a_graph_that_holds_the_update_gives_the_step(train, way, phase):
    source = graphed(way, FAULTS[phase])
    run = train(source)
    assert [it[:3] for it in places(run)] == [("non-finite", BAD_STEP, phase)]
    assert "had already updated the weights" in run.findings[0]["message"]
    check_steps(train, run, source)


def test_nothing_is_added_to_a_graph_that_is_captured_before_the_first_update(train):
    source = """
        import graphs_on_cpu; graphs_on_cpu.install()  # On a GPU too, for its list of operations.
        model, x = nn.Linear(4, 4, device="cpu").bfloat16(), torch.ones(2, 4).bfloat16()
        opt, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()
        model(x).sum().backward()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        print([operation[0] for operation in graph._recorder.operations])
    """
    assert train(source).stdout == train(source, None).stdout
