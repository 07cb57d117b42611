"""The probe changes nothing, and its own troubles never reach the trainer."""

import os
import subprocess
import sys

import pytest

from trainer import FIXTURES

# Everything that a forward pass can touch, and one overflow that forces a replay.
STATEFUL = """
    import copy, hashlib, io, random, numpy
    from torch.utils.checkpoint import checkpoint
    random.seed(0); numpy.random.seed(0)
    generator, tally, hooked = torch.Generator().manual_seed(0), torch.zeros(()), []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 8, max_norm=0.5)
            self.norm, self.fc = nn.BatchNorm1d(8), nn.Linear(8, 8)
            self.rnn = nn.GRU(8, 8)
            self.frozen = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.frozen.requires_grad_(False)
            self.register_buffer("table", torch.zeros(200, 200))
            self.calls, self.history = 0, []

        def forward(self, tokens, gain):
            self.calls += 1
            self.history.append(self.calls)
            tally.add_(1)
            self.table[0] += 1
            with torch.autocast("cpu", enabled=False):
                x = self.frozen.eval()(torch.rand(1, 16, 8, generator=generator))[0]
                x = self.rnn(self.norm(self.embed(tokens) + x))[0]
            x = F.dropout(x, 0.1) + random.random() + numpy.random.rand()
            return checkpoint(self.fc, x * gain, use_reentrant=True).prod(-1)

    model = Model()
    model.fc.weight.register_hook(lambda gradient: hooked.append(1))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=FUSED)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for step in range(8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.randint(0, 10, (16,)), gain=1e6 if step == 3 else 1).float().mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        print(loss.item().hex(), scaler.get_scale())

    grads = [p.grad.nan_to_num() for p in model.parameters() if p.grad is not None]
    generators = [torch.get_rng_state(), generator.get_state()]
    for tensor in [*model.state_dict().values(), *grads, *generators]:
        print(hashlib.sha256(tensor.numpy()).hexdigest())
    print(model.calls, model.history, tally, len(hooked), random.random(), numpy.random.rand())
    pickled = io.BytesIO()
    torch.save(copy.deepcopy(model), pickled)
    print(b"ulpscope" in pickled.getvalue())
"""

HEALTHY = FIXTURES / "cases" / "healthy_01.py"


@pytest.mark.parametrize("fused", ["True", "False"])
def test_a_replay_leaves_no_trace(train, fused):
    script = STATEFUL.replace("FUSED", fused)
    watched = train(script)
    assert [(found["kind"], found["step"]) for found in watched.findings] == [("overflow", 3)]
    assert watched.stdout == train(script, None).stdout


def test_a_long_run_drops_no_reference_to_none(train):
    """Python 3.11 and earlier abort when None has no reference left."""
    script = """
        import gc, sys
        model = nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(600):
            model(torch.randn(8, 4)).square().mean().backward()
            opt.step()
            opt.zero_grad()
            if step in (99, 599):
                gc.collect()
                print(sys.getrefcount(None))
    """
    early, late = map(int, train(script).stdout.split())
    assert late > early - 400  # A cache may free some, but not one for each step.


def test_a_compiled_model_is_compiled_once(train):
    script = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            compiled(torch.randn(8, 4)).square().mean().backward()
            opt.step()
        print(graphs, model[0].weight.sum().item())
    """
    watched = train(script)
    assert watched.stdout == train(script, None).stdout
    assert "Warning" not in watched.stderr
    assert watched.events("gap") == []


@pytest.mark.parametrize(
    "victim",
    [
        "observe.audit.Audit.leave",
        "checks.fp8.Fp8Range.layer_output",
        "checks.silent.SilentChecks.enter",
        "step.steps.take_vitals",
        "replay.model_call.ModelCall.finish",
    ],
)
def test_an_error_in_the_probe_is_said_once_and_training_goes_on(start, train, victim):
    script = f"""
        import runpy, tampering
        tampering.break_function({victim!r})
        runpy.run_path({str(HEALTHY)!r})
    """
    run = start(script).finish()
    assert (run.exit_code, run.stdout) == (0, train(HEALTHY, None).stdout)
    (gap,) = run.events("gap")[:1]
    assert "RuntimeError: broken" in gap["message"]
    assert run.stderr.count("turned off") == 1


def test_a_run_folder_that_cannot_be_made(start, tmp_path):
    (tmp_path / "file").touch()
    flags = ["--dir", str(tmp_path / "file" / "run"), "--wait"]
    run = start(FIXTURES / "cases" / "case_02.py", flags).finish()
    assert run.exit_code == 0
    assert run.stderr.count("Cannot write") == 1
    assert "fully masked row" in run.stderr


def test_a_disk_that_fills_up(start):
    script = f"""
        import resource, runpy
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
        runpy.run_path({str(HEALTHY)!r})
    """
    run = start(script).finish()
    assert run.exit_code == 0
    assert run.stderr.count("Cannot write") == 1
    assert "step 50" in run.stdout
    assert run.events("step")


def test_nothing_is_kept_alive_and_memory_does_not_grow(train):
    script = """
        import gc, weakref
        gc.disable()
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        opt = torch.optim.Adam(model.parameters())

        def objects_after(steps):
            for _ in range(steps):
                opt.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                opt.step()
            return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

        early, late = objects_after(20), objects_after(400)
        assert late < early + 20, (early, late)
        alive = weakref.ref(model[0].weight)
        del model, opt
        gc.collect()
        assert alive() is None
    """
    assert len(train(script).events("step")) == 420


def test_diagnoses_leave_nothing_for_the_garbage_collector(train):
    script = """
        import gc
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step(scale):
            opt.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = (model(torch.randn(64, 4) * scale).float() - 1).square().mean()
            loss.backward()
            opt.step()

        step(1)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        for number in range(1, 60):
            step({40: 50, 59: float("inf")}.get(number, 1))
        del model, opt
        gc.collect()
        kinds = {type(it) for it in gc.garbage}
        kept = [it for it in kinds if it is torch.Tensor or it.__module__.startswith("ulpscope")]
        assert not kept, kept
    """
    found = [event["finding"] for event in train(script).events("finding")]
    assert {(it["step"], it["kind"] == "loss-spike") for it in found} == {(40, True), (59, False)}


def test_data_loader_workers_stay_out_of_the_record(train):
    script = """
        model = nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            for x in torch.utils.data.DataLoader(torch.randn(12, 4), 4, num_workers=2):
                model(x).square().mean().backward()
                opt.step()
    """
    events = train(script).events()
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert [event["steps"] for event in events if event["type"] == "end"] == [6]


INTROSPECTION = """
import atexit, os, pickle, sys
class Mine: pass
print(__name__, sys.argv[1:], os.path.basename(__file__), sys.path[0], "torch" in sys.modules)
atexit.register(lambda: print(len(pickle.dumps(Mine()))))
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["job/main.py"], ["-m", "job.main"]])
def test_the_script_runs_as_python_would_run_it(tmp_path, target):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "main.py").write_text(INTROSPECTION)

    def run(*prefix):
        command = [sys.executable, *prefix, *target, "--wait", "-m", "--", "--dir=x"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout

    assert run("-m", "ulpscope") == run()
    assert run()[0] == 7
    (run_dir,) = (tmp_path / ".ulpscope" / "runs").iterdir()
    assert [name.partition(".")[2] for name in os.listdir(run_dir)] == ["ulpscope.jsonl"]


def test_a_torch_that_is_too_old_is_a_gap(train):
    script = """
        import ulpscope
        torch.__version__ = "2.5.1+cu121"
        ulpscope.watch(nn.Linear(2, 2), dir="run")
    """
    gap = train(script, None).events("gap")[0]
    assert (
        gap["message"] == "Nothing is watched: this is torch 2.5.1+cu121, and the probe needs 2.6."
    )
