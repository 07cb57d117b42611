"""`%load_ext ulpscope` in a real Jupyter kernel. The tests share it, as a user's cells do."""

import re
import textwrap
import time
from pathlib import Path

import pytest
from jupyter_client.manager import KernelManager

from commands import environment, line_of, report
from ranks import records_of
from trainer import HANG_SECONDS

DEFINITIONS = """import gc, os, threading, weakref, torch, torch.nn as nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4)  # definition
    def forward(self, x, gain):
        return self.up(x) / gain  # origin

def build():
    torch.manual_seed(0)
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

def fit(model, opt, bad=None, steps=4):
    for step in range(steps):
        loss = model(torch.randn(2, 4), float(step != bad)).square().mean()
        opt.zero_grad(); loss.backward(); opt.step()
    print(loss.item())

def loss_of(model, gain=1.0):
    return model(torch.randn(2, 4), gain).square().mean()

def fit_by_hand(model, bad=None, steps=4):
    for step in range(steps):
        model.zero_grad(); loss_of(model, float(step != bad)).backward()
        for p in model.parameters(): p.data -= 0.1 * p.grad

def update(opt, loss):
    opt.zero_grad(); loss.backward(); opt.step()
"""
ORIGIN = f"at Cell In[2], line {line_of('# origin', DEFINITIONS)}"


class Kernel:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def run(self, code, status="ok"):
        """Returns what appears under the cell."""
        shown = []
        reply = self.client.execute_interactive(
            code, timeout=HANG_SECONDS, output_hook=lambda it: shown.append(it["content"])
        )
        assert reply["content"]["status"] == status, shown
        text = "".join(it.get("text", "") for it in shown)
        assert not re.search("turned off|not (be )?watched", text), text
        return text


def runs_in(text):
    return [Path(path) for path in re.findall(r"Recording this run in (.*)", text)]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(ip="127.0.0.1")
    variables = environment(JPY_SESSION_NAME="try.ipynb", IPYTHONDIR=str(folder / "ipython"))
    manager.start_kernel(cwd=folder, env=variables)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(HANG_SECONDS)
        kernel = Kernel(client, folder)
        assert kernel.run("%load_ext ulpscope") + kernel.run(DEFINITIONS) == ""
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_new_model_is_a_run_with_its_own_finding(kernel):
    for bad in (2, 1):
        shown = kernel.run(f"model, opt = build(); fit(model, opt, bad={bad})")
        assert f"error at step {bad}:" in shown and ORIGIN in shown
        (run,) = runs_in(shown)
        told = report(kernel.folder)
        (finding,) = told["findings"]
        assert (told["folder"], finding["step"]) == (str(run), bad)
        assert "# origin" in Path(finding["file"]).read_text().split("\n")[finding["line"] - 1]
        (record,) = records_of(run)
        assert record.start["script"] == str(kernel.folder / "try.ipynb")
        layer = record.events("model")[0]["layers"][1]
        assert layer["line"] == line_of("# definition", DEFINITIONS)


def test_a_model_that_is_still_broken_is_reported_again(kernel):
    kernel.run("model, opt = build(); fit(model, opt, bad=2)")
    shown = kernel.run("fit(model, opt)")
    assert "error at step 7, as at step 2" in shown and ORIGIN in shown
    assert kernel.run("1 + 1") == ""


def told_by(run):
    """Returns a run's steps, and the step, model and line of each of its findings."""
    (record,) = records_of(run)
    findings = [(it["step"], it["model"], it["line"]) for it in record.findings]
    return [it["step"] for it in record.events("step")], findings


def fault_at(step, model="Net"):
    return [(step, model, line_of("# origin", DEFINITIONS))]


@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("between", ["", "loss_of(second[0]), loss_of(first[0])"])
def test_models_that_were_built_first_are_a_run_each(kernel, bad, between):
    shown = kernel.run(
        f"first, second, third = build(), build(), build()\nfit(*first, bad=2)\n{between}\n"
        f"fit(*second, bad={bad}); fit(*third)"
    )
    assert shown.count(ORIGIN) == 2
    assert kernel.run("print(torch._C._len_torch_function_stack())") == "0\n"
    faults = fault_at(2), fault_at(bad), []
    assert list(map(told_by, runs_in(shown))) == [([0, 1, 2, 3], it) for it in faults]


def test_a_model_without_an_optimizer_is_a_new_run(kernel):
    for bad in (2, 0, None, 1):
        shown = kernel.run(f"model = Net(); fit_by_hand(model, bad={bad})")
        (run,) = runs_in(shown)
        assert told_by(run) == ([0, 1, 2, 3], [] if bad is None else fault_at(bad))
        assert shown.count("error at") == (bad is not None)
    shown = kernel.run("""
model = Net()
for step in range(4):
    gradients = torch.autograd.grad(loss_of(model, float(step != 2)), list(model.parameters()))
    for p, gradient in zip(model.parameters(), gradients): p.data -= 0.1 * gradient
""")
    assert told_by(*runs_in(shown)) == ([0, 1, 2, 3], fault_at(2))
    shown = kernel.run("assert loss_of(model := Net(), 0.0).isfinite()", status="error")
    assert told_by(*runs_in(shown)) == ([], fault_at(0))


@pytest.mark.parametrize("check", ["if not loss.isfinite(): break", "pass"])
def test_a_model_that_was_left_at_its_fault_keeps_it(kernel, check):
    shown = kernel.run(f"""
pairs = build(), build()
for (model, opt), bad in zip(pairs, (0, 2)):
    for step in range(4):
        loss = loss_of(model, float(step != bad))
        {check}
        opt.zero_grad(); loss.backward()
        if not loss.isfinite(): break
        nn.utils.clip_grad_norm_(model.parameters(), 1); opt.step()
""")
    assert list(map(told_by, runs_in(shown))) == [([], fault_at(0)), ([0, 1], fault_at(2))]


def test_the_first_step_of_a_new_run_has_its_own_loss(kernel):
    shown = kernel.run("""
pairs, scaler = (build(), build()), torch.amp.GradScaler("cpu")
for model, opt in pairs:
    for batch in range(5):  # The last one is left over.
        loss = loss_of(model); scaler.scale(loss).backward(); print("loss", loss.item())
        if batch % 2: scaler.step(opt); scaler.update(); opt.zero_grad()
""")
    losses = list(map(float, re.findall(r"^loss (.*)", shown, re.MULTILINE)))
    steps = [it for run in runs_in(shown) for it in records_of(run)[0].events("step")]
    assert [it["step"] for it in steps] == [0, 1, 0, 1]
    expected = [sum(losses[at : at + 2]) for at in (0, 2, 5, 7)]
    assert [it["loss"] for it in steps] == pytest.approx(expected, rel=1e-4)


def test_a_new_run_can_begin_inside_a_closure(kernel):
    shown = kernel.run("""
models = Net(), Net()
for model, opt in [(it, torch.optim.LBFGS(it.parameters(), 0.01, 3)) for it in models]:
    def closure():
        opt.zero_grad(); loss = loss_of(model); loss.backward(); return loss
    for step in range(3): opt.step(closure)
""")
    assert list(map(told_by, runs_in(shown))) == [([0, 1, 2], [])] * 2


# Each trains `a`, and uses `b`, for six steps.
TOGETHER = {
    "a GAN whose critic begins": """
        for _ in range(3): update(opt_a, a(b(x, 1).detach(), 1).mean())
        a.requires_grad_(False); update(opt_b, a(b(x, 1), 1).mean()); a.requires_grad_(True)
    """,
    "a GAN whose critic begins on real data": """
        update(opt_a, a(x, 1).mean())
        if step > 2: update(opt_b, a(b(x, 1), 1).mean())
    """,
    "a GAN whose generator begins": """
        b.requires_grad_(False); update(opt_a, b(a(x, 1), 1).mean()); b.requires_grad_(True)
        if step > 2: update(opt_b, b(x, 1).mean())
    """,
    "a teacher without no_grad": """
        target = b(x, 1).detach() if step > 2 else x
        update(opt_a, (a(x, 1) - target).square().mean())
    """,
    "an EMA copy": """
        update(opt_a, loss_of(a))
        if step == 2: b = copy.deepcopy(a)
        if step > 2: b.up.weight.data.lerp_(a.up.weight.data, 0.1); loss_of(b).item()
    """,
    "an ensemble": "update(opt_a, loss_of(a)); update(opt_b, loss_of(b))",
    "an actor and a critic": """
        with torch.no_grad(): [(a(x, 1), b(x, 1)) for _ in range(4)]
        for _ in range(3): update(opt_a, loss_of(a))
        for _ in range(3): update(opt_b, loss_of(b))
    """,
    "first-order MAML": """
        b = copy.deepcopy(a); fit_by_hand(b, steps=2)
        for p, q in zip(a.parameters(), b.parameters()): p.grad = q.grad
        opt_a.step()
    """,
}


@pytest.mark.parametrize("name", TOGETHER)
def test_models_that_train_together_are_one_run(kernel, name):
    loop = textwrap.indent(textwrap.dedent(TOGETHER[name]), "    ")
    setup = "import copy; (a, opt_a), (b, opt_b), x = build(), build(), torch.randn(2, 4)"
    shown = kernel.run(f"{setup}\nfor step in range(6):\n{loop}")
    assert shown.count("[ulpscope]") == len(runs_in(shown)) == 1


def test_each_model_of_one_run_gets_its_own_finding(kernel):
    shown = kernel.run("""
pairs = build(), build()
for step in range(6):
    for (model, opt), bad in zip(pairs, (1, 3)): update(opt, loss_of(model, float(step != bad)))
""")
    assert "error at step 1:" in shown and "error at step 3:" in shown
    assert {*fault_at(1), *fault_at(3, "Net 2")} <= set(told_by(*runs_in(shown))[1])


def test_each_trainer_gives_its_own_step_number(kernel):
    kernel.run("""
from transformers import Trainer, TrainingArguments
class Lm(Net):
    def forward(self, x):
        return {"loss": super().forward(x, float(trainer.state.global_step != 2)).square().mean()}
settings = TrainingArguments(
    max_steps=4, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no"
)""")
    for _ in range(2):
        shown = kernel.run(
            "trainer = Trainer(Lm(), settings, train_dataset=[{'x': torch.ones(4)}] * 64)\n"
            "trainer.train()"
        )
        assert "In Trainer's own count, this is step 3." in shown
        assert [it["trainerStep"] for it in records_of(*runs_in(shown))[0].findings] == [3]
    assert "own count" not in kernel.run("fit(*build(), bad=1)")


@pytest.mark.parametrize("steps", [0, 2])
def test_a_cell_that_raises_on_its_loss_gets_the_finding_and_the_next_does_not(kernel, steps):
    train = f"fit(model, opt, steps={steps})\n" if steps else ""
    check = "loss = model(torch.ones(2, 4), 0.0).sum(); assert loss.isfinite()"
    for _ in range(2):
        shown = kernel.run(f"model, opt = build()\n{train}{check}", status="error")
        assert f"error at step {steps}:" in shown and ORIGIN in shown
    assert kernel.run("fit(*build())").count("[ulpscope]") == 1  # where the new run is


def test_a_callback_whose_cell_is_run_again_is_called_once(kernel):
    for _ in range(2):
        kernel.run("import ulpscope\n@ulpscope.on_finding\ndef tell(it): print('told', it['step'])")
    assert kernel.run("fit(*build(), bad=1)").count("told 1") == 1


def test_a_healthy_model_goes_on_after_a_wait_and_a_new_optimizer(kernel):
    (run,) = runs_in(kernel.run("model, opt = build(); fit(model, opt, steps=8)"))
    time.sleep(3)
    shown = kernel.run("fit(model, torch.optim.SGD(model.parameters(), lr=0.01))")
    assert "ulpscope" not in shown
    told = report(kernel.folder, str(run))
    assert (told["findings"], told["incidents"], told["processes"][0]["lastStep"]) == ([], [], 11)


def test_a_new_model_resumes_from_what_was_loaded_before_its_optimizer(kernel):
    kernel.run(
        "model, opt = build(); fit(model, opt)\n"
        "torch.save({'model': model.state_dict(), 'opt': opt.state_dict(), 'step': 4}, 'saved.pt')"
    )
    shown = kernel.run(
        "saved, model = torch.load('saved.pt'), Net(); model.load_state_dict(saved['model'])\n"
        "opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)\n"
        "opt.load_state_dict(saved['opt']); fit(model, opt, bad=1)"
    )
    assert "error at step 5:" in shown and shown.count("Fix:") == 1


def test_a_model_that_was_built_first_resumes_in_its_own_run(kernel):
    shown = kernel.run(
        "(model, opt), second = build(), build(); fit(model, opt, steps=6)\n"
        "torch.save({'model': model.state_dict(), 'opt': opt.state_dict()}, 'six.pt')\n"
        "fit(model, opt); saved = torch.load('six.pt')\n"
        "second[0].load_state_dict(saved['model']); second[1].load_state_dict(saved['opt'])\n"
        "fit(*second)"
    )
    first, second = runs_in(shown)
    assert records_of(first)[0].events("restore") == []
    assert told_by(second) == ([6, 7, 8, 9], [])


def test_an_inner_loop_does_not_begin_a_run_on_every_step(kernel):
    loop = "outer = build()\nfor _ in range(6): fit(*build(), steps=1); fit(*outer, steps=1)"
    assert len(runs_in(kernel.run(loop))) <= 3


def test_a_sweep_leaves_nothing_behind(kernel):
    count = (
        "gc.collect(); print(len(os.listdir('/dev/fd')), threading.active_count(), "
        "len(nn.modules.module._global_forward_hooks), len(__import__('sys').meta_path))"
    )
    kernel.run("model, opt = build(); fit(model, opt); first = weakref.ref(model)")
    before = kernel.run(count)
    assert len(runs_in(kernel.run("for _ in range(5): model, opt = build(); fit(model, opt)"))) == 5
    for now, then in zip(kernel.run(count).split(), before.split(), strict=True):
        assert int(now) <= int(then) + 1  # A leak would add one for each run.
    assert kernel.run("print(first())") == "None\n"


def test_unloading_restores_torch_and_the_losses_were_the_same(kernel):
    watched = re.sub(r"\[ulpscope.*\n", "", kernel.run("fit(*build())"))
    kernel.run("%unload_ext ulpscope")
    assert kernel.run("fit(*build())") == watched
    assert kernel.run("print(torch.save.__code__.co_name)") == "save\n"
    assert ORIGIN in kernel.run("%load_ext ulpscope\nfit(*build(), bad=1)")
