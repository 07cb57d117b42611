"""Ways to compile the model of origins.py, and backends with a fault to put in."""

from origins import script

# `when_bad` reads an integer, which would make the script compile again on each step.
SETUP = """
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from functorch.compile import make_boxed_func
aten, gain = torch.ops.aten, torch.ones(())
OPTIONS = dict(backend="aot_eager")

def replacing(operator, replacement, backward=False):
    def keep(graph, _):
        return make_boxed_func(graph)

    def spoil(graph, _):
        for node in graph.graph.nodes:
            if node.target is operator:
                node.target = replacement
        graph.recompile()
        return make_boxed_func(graph)

    forward, backward = (keep, spoil) if backward else (spoil, keep)
    return dict(backend=aot_autograd(fw_compiler=forward, bw_compiler=backward))

def loss_of(x, y):
    return F.cross_entropy(model(x), y)

def train_step(x, y):
    opt.zero_grad()
    loss_of(x, y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
"""

REPORT = """
weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(__import__("hashlib").sha256(weights).hexdigest(), torch.rand(1).item())
print(dict(counters["stats"]), sum(counters["graph_break"].values()))
"""

WAYS = {
    "the model": "model = torch.compile(model, fullgraph=True, **OPTIONS)",
    "the model in place": "model.compile(fullgraph=True, **OPTIONS)",
    "a block": "model.middle = torch.compile(model.middle, fullgraph=True, **OPTIONS)",
    "a block in place": "model.middle.compile(fullgraph=True, **OPTIONS)",
    "a block's forward": "model.middle.forward = torch.compile(model.middle.forward, **OPTIONS)",
    "the model with its loss": "loss_of = torch.compile(loss_of, fullgraph=True, **OPTIONS)",
    "the whole step": "train_step = torch.compile(train_step, **OPTIONS)",
}
FAULTS = {
    "forward": "return self.fc((x.abs() * gain).log())  # origin",
    "backward": "return self.fc((x.abs() * gain).sqrt())  # origin",
}


def compiled_script(way, middle, gain="when_bad(0, 1)", setup=""):
    setup = f"{SETUP}\n{setup}\n{WAYS.get(way, way)}"
    source = script(middle, setup=setup, loop=f"gain.fill_({gain})\ntrain_step(x, y)") + REPORT
    return source.replace("AdamW", "SGD")  # which compiles several times faster


def check_unchanged(watched, bare):
    """It has the same weights, random state and graphs, and no further graph break."""
    (own, own_breaks), (expected, breaks) = (it.stdout.rsplit(" ", 1) for it in (watched, bare))
    assert own == expected
    assert int(own_breaks) <= int(breaks)


def places(run):
    return [
        (it["kind"], it["step"], it["phase"], it.get("module"), it["line"]) for it in run.findings
    ]
