"""What fp8 does to a live model's loss and gradients, against torchao's emulated training."""

import json
import runpy
import textwrap
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from editor import Editor
from fp8_oracle import converted, effect, step_of
from trainer import PRELUDE, wait_for
from ulpscope.sensitivity.choice import search
from ulpscope.sensitivity.trials import Effect

MOE = Path(__file__).parents[2] / "examples" / "float8_moe" / "train.py"

# A tied head, dropout, a recomputed block, running statistics and two micro-batches.
MODEL = """
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(320, 64, padding_idx=8), nn.BatchNorm1d(16)
        self.block = nn.Sequential(nn.Linear(64, 288), nn.GELU(), nn.Linear(288, 64))
        self.last = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 64, bias=False))
        self.head = nn.Linear(64, 320, bias=False)
        self.head.weight = self.embed.weight
        self.calls = 0

    def forward(self, ids):
        self.calls += 1
        x = self.norm(self.embed(ids))
        x = x + checkpoint(self.block, x, use_reentrant=False)
        return self.head(self.last(x).relu())

def losses(model):
    torch.manual_seed(1)
    for ids in torch.randint(320, (2, 4, 17)):
        yield F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()) / 2

model = Net()
"""

# It waits before step 2, so that a request is answered on that step.
LOOP = """
import os, time
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    if step == 2:
        torch.save(model.state_dict(), "before.pt")
        while not os.path.exists("go"):
            time.sleep(0.01)
    optimizer.zero_grad()
    for loss in losses(model):
        loss.backward()
    optimizer.step()
print([it.double().sum().item() for it in model.state_dict().values()])
print(torch.rand(1).item(), getattr(model, "calls", 0))
print([sorted(vars(it)) for it in model.modules()])
"""


def ask_of_step_2(trainer, *requests):
    """Sends the requests while the script waits, and returns the replies."""
    wait_for((trainer.folder / "before.pt").exists)
    editor = Editor.attach(trainer, breakpoints=False)
    for number, (method, params) in enumerate(requests):
        editor.socket.send(json.dumps({"id": number, "method": method, "params": params}))
    for _ in range(2):  # The second is read only after the requests have been queued.
        editor.call("hello", protocol=1)
    (trainer.folder / "go").touch()
    replies = {}
    while len(replies) < len(requests):
        if reply := editor._receive():
            replies[reply["id"]] = reply.get("result") or reply["error"]
    return [replies[number] for number in range(len(requests))]


def effects(recipe="rowwise"):
    return "fp8Effects", {"recipe": recipe, "from": 0}


def assert_close(measured, expected):
    assert measured["gradientError"] == pytest.approx(expected["gradientError"], rel=0.05)
    assert measured["lossChange"] == pytest.approx(expected["lossChange"], rel=0.05, abs=2e-5)


def test_each_recipe_has_torchaos_effect_and_the_run_is_unchanged(start):
    recipes = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
    choice = {"recipe": "rowwise", "order": [1, 0, 2, 3], "errors": [0.01] * 4, "budget": 0.04}
    trainer = start(MODEL + LOOP)
    *results, chosen = ask_of_step_2(trainer, *map(effects, recipes), ("fp8Choice", choice))
    plain = start(MODEL + LOOP, flags=None)
    (plain.folder / "go").touch()
    assert trainer.finish().stdout == plain.finish().stdout != ""

    scope = {}
    exec(PRELUDE + MODEL, scope)
    model, losses = scope["model"], scope["losses"]
    model.load_state_dict(torch.load(trainer.folder / "before.pt"))
    exact = step_of(model, losses)
    names = ["block.0", "block.2", "last.1", "head"]

    def torchaos(layers, recipe):
        return effect(exact, step_of(converted(model, layers, recipe), losses))

    for recipe, result in zip(recipes, results, strict=True):
        assert (result["step"], result["loss"]) == (2, pytest.approx(exact[0]))
        assert [it["module"] for it in result["layers"]] == names
        assert_close(result["all"], torchaos(names, recipe))
        for layer in result["layers"]:
            assert_close(layer, torchaos([layer["module"]], recipe))
    assert len(chosen["tried"]) > 1
    for trial in chosen["tried"]:
        layers = [names[index] for index in choice["order"][: trial["count"]]]
        assert_close(trial, torchaos(layers, "rowwise"))


def test_a_model_that_runs_fp8_already_is_compared_with_high_precision(start, monkeypatch):
    trainer = start(MOE, ["--wait"])
    editor = Editor.attach(trainer, [{"on": "layer", "layer": "head"}])
    editor.next_event("stopped", reason="breakpoint")
    for step in (1, 2, 3):
        editor.call("step")
        editor.next_event("stopped", step=step)
    method, params = effects()
    result = editor.ask(method, **params)
    measured = {it["module"]: it for it in result["layers"]}
    assert list(measured) == ["stem", "router", "experts", "head"]
    in_use = [measured[name]["index"] for name in ("stem", "experts", "head")]
    choice = {"order": in_use, "errors": [0, 0, 0], "budget": 10}
    (together,) = editor.ask("fp8Choice", recipe="rowwise", **choice)["tried"]

    # The example itself, up to the same step: torchao's gradients there, and its batch.
    example, seen = runpy.run_path(str(MOE)), {}
    scope, steps = example["main"].__globals__, iter(range(4))

    class Kept(example["Model"]):
        def forward(self, x):
            seen.update(model=self, x=x)
            return super().forward(x)

    def mse_loss(output, target, original=torch.nn.functional.mse_loss):
        seen["target"] = target
        return original(output, target)

    def stop_at_step_3(*_):
        if next(steps) == 3:
            raise InterruptedError

    scope["Model"] = Kept
    monkeypatch.setattr(scope["F"], "mse_loss", mse_loss)
    monkeypatch.setattr(scope["moe_tensor"], "_quantize_then_scaled_grouped_mm", None)
    monkeypatch.setattr("sys.argv", ["train.py"])
    with register_optimizer_step_pre_hook(stop_at_step_3), pytest.raises(InterruptedError):
        example["main"]()

    def losses(model):
        yield mse_loss(model(seen["x"]), seen["target"])

    plain = example["Model"](16)
    for own, trained in zip(plain.parameters(), seen["model"].parameters(), strict=True):
        own.data.copy_(getattr(trained, "_data", trained))
    exact = step_of(plain, losses)
    assert_close(together, effect(exact, step_of(seen["model"], losses)))
    plain.experts = seen["model"].experts
    assert_close(measured["experts"], effect(exact, step_of(plain, losses)))


def test_under_autocast_with_a_scaled_loss_the_figures_have_no_scale(start):
    script = """
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16))
    x, y = torch.randn(2, 16, 32), torch.randn(2, 16, 16)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler("cpu")
    while True:
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    trainer = start(script)
    wait_for(lambda: trainer.events("step"))
    method, params = effects()
    result = Editor.attach(trainer, breakpoints=False).ask(method, **params)

    scope = {}
    exec(PRELUDE + textwrap.dedent(script).partition("optimizer,")[0], scope)
    model = scope["model"]
    losses = lambda it: [torch.nn.functional.mse_loss(it(scope["x"]), scope["y"])]  # noqa: E731
    exact = step_of(model, losses)
    expected = effect(exact, step_of(converted(model, ["0", "2"], "rowwise"), losses))
    assert result["loss"] == pytest.approx(exact[0], rel=1e-3)
    assert result["all"]["gradientError"] == pytest.approx(expected["gradientError"], rel=0.2)


def test_a_layer_that_was_promoted_is_replayed_in_its_wider_dtype(start):
    script = """
    block = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    model = nn.Sequential(block, nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    block[0].weight.data *= 1e5
    while True:
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(16, 16)).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
    editor = Editor.attach(start(script, ["--wait"]))
    editor.next_event("stopped", reason="fault")
    editor.ask("act", action="promote", layers=["0"], dtype="float32")
    editor.ask("act", action="skip")
    editor.call("step")
    editor.next_event("stopped", step=1)
    method, params = effects()
    errors = [it["gradientError"] for it in editor.ask(method, **params)["layers"]]
    assert len(errors) == 2 and all(0.001 < it < 0.2 for it in errors)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("(model(x) * model(x + 1)).mean()", "one loss depends on several model calls"),
        ("Square.apply(model(x)).mean()", "a custom function"),
        ("logged(x).square().mean()", "its code"),
    ],
)
def test_a_step_that_cannot_be_replayed_gets_the_reason_and_no_figure(start, loss, reason):
    script = f"""
class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)
    backward = staticmethod(lambda ctx, gradient: gradient)

class Logged(nn.Sequential):
    def forward(self, x):
        with open("log", "a") as file:
            file.write("call ")
        return super().forward(x)

logged, x = Logged(nn.Linear(16, 16)), torch.randn(16, 16)
model = logged if {"logged" in loss} else nn.Linear(16, 16)
losses = lambda model: [{loss}]
"""
    trainer = start(script + LOOP)
    (refusal,) = ask_of_step_2(trainer, effects())
    assert reason in refusal["message"]
    assert trainer.finish().exit_code == 0
    if "logged" in loss:
        assert (trainer.folder / "log").read_text() == "call " * 5


@pytest.mark.parametrize("power", [0.25, 0.5, 1, 2])
def test_the_search_finds_a_count_that_fits_however_errors_add_up(power):
    error_of = lambda count: 0.02 * count**power  # noqa: E731
    tried = dict(search([0.02] * 40, 0.1, lambda count: Effect(error_of(count), 0)))
    found = max(count for count, it in tried.items() if it.gradient_error <= 0.1)
    assert found >= 0.5 * max(count for count in range(41) if error_of(count) <= 0.1)
    assert len(tried) <= 4
