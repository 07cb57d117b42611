"""`%load_ext ulpscope` in a real Jupyter kernel. The tests share it, as a user's cells do."""

import re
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


def test_a_second_model_that_was_built_with_the_first_is_not_silent(kernel):
    kernel.run("first, second = build(), build(); fit(*first, bad=2)")
    assert ORIGIN in kernel.run("fit(*second, bad=1)")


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
