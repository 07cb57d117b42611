"""What-ifs on a failing step, and the actions that follow from them."""

import itertools
import json
import math
import random

import pytest
import torch

from editor import Editor
from ulpscope.debug.search import smallest_cure

# On step 3 `first` overflows, and `second` cannot take its result in float16 either.
TWO_LAYERS = """
    from torch.utils.checkpoint import checkpoint

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
            self.pair = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
            with torch.no_grad():
                self.pair[0].weight.fill_(1000), self.pair[1].weight.fill_(1e-4)
                self.stem.weight.fill_(1)

        def forward(self, x):
            return self.head(RUN(self.pair, self.stem(x)).tanh())

    model = Model()
    opt = torch.optim.SGD(model.parameters(), lr=1e-9)
    for step in range(6):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.full((2, 4), 10.0 if step >= 3 else 0.1)).float().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(step, loss.item(), model.head.weight.grad.sum().item())
"""


def held(start, script, breakpoints=True, **fields):
    run = start(script, ["--wait"])
    editor = Editor.attach(run, breakpoints)
    editor.next_event("resumed")
    return run, editor, editor.next_event("stopped", **fields)


def names(verdict):
    return [layer["module"] for layer in verdict["layers"]]


def losses(run):
    return [float(event["loss"]) for event in run.events("step") if "loss" in event]


def finish(run, editor):
    editor.call("continue")
    editor.next_event("end")
    assert run.finish().exit_code == 0, run.stderr
    assert "turned off" not in run.stderr
    return [event["reason"] for event in run.events("stopped")]


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("lambda f, x: f(x)", "bfloat16"),
        ("lambda f, x: checkpoint(f, x, use_reentrant=False)", "float32"),
        ("lambda f, x: checkpoint(f, x, use_reentrant=True)", "float32"),
    ],
)
def test_a_cure_may_take_two_layers_and_a_skip(start, call, dtype):
    run, editor, _ = held(start, TWO_LAYERS.replace("RUN", f"({call})"), step=3)
    assert sorted(names(editor.ask("whatIf", dtype=dtype))) == ["pair.0", "pair.1"]
    alone = editor.ask("whatIf", dtype=dtype, layers=["pair.0"])
    assert (alone["verdict"], alone["layers"]) == ("precision", [])
    assert "still fails" in alone["message"]

    assert editor.ask("stop")["harmful"]
    editor.ask("act", action="promote", layers=["pair.*"], dtype=dtype)
    editor.ask("act", action="skip")
    assert not editor.ask("stop")["harmful"]
    assert finish(run, editor) == ["entry", "fault"]
    assert all(map(math.isfinite, losses(run)[4:]))
    assert [event["action"] for event in run.events("action")] == ["promote", "skip"]


def test_a_half_model_is_cured_without_autocast(start):
    script = """
        class Norm(nn.Module):
            def forward(self, x):
                return x * x / (x * x).sum(-1, keepdim=True).half()
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Norm(), nn.Linear(4, 1)).half()
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(5):
            model[1].bias.data.fill_(300 if step >= 2 else 1)
            opt.zero_grad()
            F.mse_loss(model(torch.randn(8, 4).half()), torch.ones(8, 1).half()).backward()
            opt.step()
            print(model[1].running_mean.tolist())
    """
    run, editor, _ = held(start, script, step=2)
    assert names(editor.ask("whatIf", dtype="float32")) == ["2"]
    editor.ask("act", action="promote", layers=["1", "2"], dtype="float32")
    editor.ask("act", action="skip")
    assert finish(run, editor) == ["entry", "fault"]
    assert all(map(math.isfinite, losses(run)[3:]))
    assert len(set(run.stdout.splitlines())) == 5  # the statistics still move


HALF_SUMS = """
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.constant_(model.weight, 1e-3)
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(2):
        opt.zero_grad()
        for batch in torch.full((2, 1), 40000.0).half().chunk(PARTS):
            model(batch).sum().backward()
        opt.step()
"""


@pytest.mark.parametrize(
    ("parts", "verdict", "words"), [(1, "precision", "does not fit"), (2, "undecided", "Their sum")]
)
def test_a_gradient_too_large_for_its_float16_weight(start, parts, verdict, words):
    _, editor, _ = held(start, HALF_SUMS.replace("PARTS", str(parts)), step=0)
    found = editor.ask("whatIf", dtype="float32")
    assert (found["verdict"], found["layers"]) == (verdict, [])
    assert words in found["message"]

    editor.ask("step")
    editor.next_event("stopped", step=1)
    weight = {"type": "tensor", "path": ["weight"], "slices": []}
    total = {"type": "statistic", "name": "sum", "of": weight}
    assert editor.ask("evaluate", expression=total, at={}) == {"value": "NaN"}
    ruined = editor.ask("whatIf", dtype="float32")
    assert (ruined["verdict"], ruined["message"][:19]) == ("undecided", "The weights already")


def test_the_same_layer_of_other_blocks_is_tried_early(start):
    script = """
        class Block(nn.Module):
            def __init__(self, weight):
                super().__init__()
                self.norm, self.out = nn.LayerNorm(2), nn.Linear(2, 2, bias=False)
                self.out.weight.data = torch.tensor([[weight, -weight], [0, 0]])
            def forward(self, x):
                return x + self.out(self.norm(x))
        model = nn.Sequential(*(Block(5e4 if i in (5, 6) else 1.0) for i in range(8)))
        opt = torch.optim.SGD(model.parameters(), lr=0)
        with torch.autocast("cpu", torch.float16):
            model(torch.tensor([[1.0, 0.0]])).sum().backward()
        opt.step()
    """
    found = held(start, script)[1].ask("whatIf", dtype="float32")
    assert sorted(names(found)) == ["5.out", "6.out"]
    assert found["replays"] <= 14
    assert [layer["module"] for layer in found["alike"]] == [f"{i}.out" for i in (0, 1, 2, 3, 4, 7)]


@pytest.mark.parametrize("loss", ["own", "own + (logits * 1e30).sum()", "own + Sum.apply(logits)"])
def test_a_gradient_too_large_to_keep_is_made_again_or_owned_up_to(start, loss):
    script = f"""
        class Model(nn.Sequential):
            def forward(self, x):
                hidden = self[0](x) * 1e3
                logits = hidden.expand(3000, 3000)
                return logits, logits.sum() * 1e30 if {loss == "own"} else hidden.sum()
        class Sum(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sum())
            backward = staticmethod(lambda ctx, gradient: torch.full((3000, 3000), 1e30))
        model = Model(nn.Linear(1, 1, bias=False))
        logits, own = model(torch.full((1, 1), 1e-20))
        ({loss}).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    _, editor, _ = held(start, script)
    verdict = editor.ask("whatIf", dtype="float32")["verdict"]
    grad = {"type": "tensor", "path": ["0", "grad"], "slices": []}
    reply = editor.call("evaluate", expression=grad, at={})
    if "Sum" not in loss:
        assert (verdict, reply["result"]["first"]) == ("data-or-maths", ["Infinity"])
    else:
        assert verdict == "undecided"
        assert "too large to keep" in reply["error"]["message"]


def test_a_fault_that_no_replay_shows_is_not_reproducible(start):
    script = """
        import itertools
        calls = itertools.count()
        class Flaky(nn.Linear):
            def forward(self, x):
                return super().forward(x) * (float("nan") if next(calls) == 2 else 1)
        model = nn.Sequential(Flaky(4, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad()
            model(torch.randn(8, 4)).mean().backward()
            opt.step()
    """
    _, editor, _ = held(start, script, step=2)
    verdict = editor.ask("whatIf", dtype="float32")
    assert verdict["verdict"] == "not-reproducible"
    assert "state that the model's code changes" in verdict["message"]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("(out.abs() * 0 + 30000).sum()", "precision"),
        ("out[out > 1e4].mean()", "data-or-maths"),
        ("(out.float() * 0).log().sum()", "data-or-maths"),
        ("((out * 1e-5) ** 2).float().log().sum()", "precision"),
        ("(out + 20).exp().mean()", "precision"),
        ("(out - out.detach()).square().sum().sqrt()", "data-or-maths"),  # only in backward
        ("(out * ((torch.ones(4).half() * 1e-5) ** 2).log()).sum()", "precision"),
    ],
)
def test_the_loss_code_is_run_again_in_float32(start, loss, expected):
    script = f"""
        model = nn.Linear(4, 4).half()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        out = model(torch.randn(2, 4).half())
        ({loss}).backward()
        opt.step()
    """
    assert held(start, script)[1].ask("whatIf", dtype="float32")["verdict"] == expected


HALF_MOMENT = """
    class Scaled(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.01 * weight.grad / (weight.grad.half() ** 2 + 1e-12).sqrt()
"""


@pytest.mark.parametrize(
    ("dtype", "optimizer", "expected"),
    [
        ("float16", "torch.optim.RMSprop(model.parameters())", "precision"),
        ("bfloat16", "torch.optim.Adam(model.parameters(), eps=0)", "data-or-maths"),
        ("float32", "Scaled(model.parameters(), {})", "precision"),
    ],
)
def test_the_optimizer_is_run_again_in_float32(start, dtype, optimizer, expected):
    script = f"""{HALF_MOMENT}
    model = nn.Linear(4, 4).to(torch.{dtype})
    opt = {optimizer}
    for step in range(2):
        model(torch.eye(4, dtype=torch.{dtype})[:2]).sum().backward()
        opt.step()
    """
    found = held(start, script, step=1)[1].ask("whatIf", dtype="float32")
    assert (found["verdict"], "Run again" in found["message"]) == (expected, True)


SCALED = """
    model = nn.Linear(4, 1)
    opt = torch.optim.AdamW(model.parameters(), lr=0.1, fused=FUSED)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(5):
        opt.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        scaler.step(opt)
        scaler.update()
        weight = model.weight
        print(weight.sum().item(), opt.state[weight]["step"].item(), weight.grad.dim())
"""
AT_STEP_2 = {
    "on": "layer",
    "layer": "Linear",
    "hitCondition": {
        "type": "binary",
        "op": "==",
        "left": {"type": "variable", "name": "hits"},
        "right": {"type": "number", "value": 3},
    },
}


@pytest.mark.parametrize("fused", [False, True])
def test_skipping_scaling_and_saving(start, fused):
    run, editor, _ = held(start, SCALED.replace("FUSED", str(fused)), [AT_STEP_2], step=2)
    assert editor.ask("whatIf", dtype="float32")["verdict"] == "sound"
    assert "2^64" in editor.refusal("act", action="scale", lossScale=-1)
    assert "No layer matches" in editor.refusal(
        "act", action="promote", layers=["x"], dtype="float32"
    )
    assert "Give another path" in editor.refusal("act", action="save", path="train.py")
    for action in ({"action": "skip"}, {"action": "scale", "lossScale": 128}, {"action": "save"}):
        editor.ask("act", **action)
    finish(run, editor)

    printed = run.stdout.splitlines()
    assert printed[1] == printed[2] != printed[3]
    assert [event["lossScale"] for event in run.events("step")] == [4, 4, 4, 128, 128]
    (saved,) = run.events("checkpoint")
    state = torch.load(saved["path"])
    assert saved["step"] == state["step"] == 2
    assert str(state["model"]["weight"].sum().item()) == printed[1].split()[0]
    assert state["scaler"]["scale"] == 4
    assert state["optimizer"]["state"][0]["step"] == 2
    assert run.findings == []


def test_the_search_finds_a_set_with_nothing_to_spare():
    generator = random.Random(0)
    leaves = ["".join(path) for path in itertools.product("abcd", repeat=3)]
    for _ in range(200):
        needed = set(generator.sample(leaves, generator.randint(1, 4)))
        trials = set()

        def cures(layers, needed=needed, trials=trials):
            trials.add(json.dumps(sorted(layers)))
            return all(leaf.startswith(tuple(layers)) for leaf in needed)

        def children(layer):
            return [layer + letter for letter in "abcd"] if len(layer) < 3 else []

        assert set(smallest_cure("", generator.sample(leaves, 3), children, cures)) == needed
        assert len(trials) < len(leaves)


def test_a_hook_that_replaces_the_output_does_not_count_twice_in_a_replay(start):
    script = """
        model = nn.Sequential(nn.Linear(4, 1))
        model.register_forward_hook(lambda _, args, output: output * 3)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(2, 4)).sum().backward()
        model[0].bias.grad.fill_(torch.nan)  # only to be stopped
        opt.step()
    """
    _, editor, _ = held(start, script)
    assert editor.tensors("Sequential", "0")[0]["output.grad"].tolist() == [[3], [3]]
