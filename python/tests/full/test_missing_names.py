"""Without any one private name, training is unharmed, the gap is stated, and the rest works."""

import subprocess
import sys

import pytest

from renamed import declared_names, probe_without, under
from trainer import Trainer

# It meets most of what the probe steps around, and overflows on step 3.
SCRIPT = """
    import functools, hashlib
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
    torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
    selective = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
            self.block = nn.Sequential(nn.Linear(8, 8), nn.GELU())

        def forward(self, x, gain=1.0):
            x = self.norm(self.stem(x))
            x = checkpoint(self.block, x, use_reentrant=False, context_fn=selective)
            return self.head(x * gain)

    model = Model()
    replica = nn.parallel.DistributedDataParallel(model)
    compiled = torch.compile(nn.Linear(8, 8).requires_grad_(False), backend="eager")
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for step in range(6):
        x = compiled(torch.randn(16, 8))
        with torch.autocast("cpu", dtype=torch.float16):
            loss = replica(x, gain=1e6 if step == 3 else 1.0).float().square().mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        with torch.no_grad():
            print(loss.item().hex(), torch.vmap(model.head)(x).sum().item().hex())
    torch.fx.symbolic_trace(model.block)
    for tensor in [*model.state_dict().values(), torch.get_rng_state()]:
        print(hashlib.sha256(tensor.numpy()).hexdigest())
"""

# The parts without which the operation at fault cannot be named. The first steps need no replay.
TRACING = {"following operations", "reading modules"}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    plain, watched = (
        Trainer(folder / name, SCRIPT, flags).finish() for name, flags in (("a", None), ("b", ()))
    )
    assert (watched.exit_code, watched.stdout) == (0, plain.stdout), watched.stderr
    assert [(found["kind"], found["step"]) for found in watched.findings] == [("overflow", 3)]
    return watched


# Only newer versions of torch have it. Without it the probe reads an older flag, and loses nothing.
OPTIONAL = {"_get_is_fx_tracing"}


@pytest.mark.parametrize("name", sorted(set(declared_names()) - OPTIONAL))
def test_without_one_of_torchs(start, tmp_path, intact, name):
    run = start(under(probe_without(name, tmp_path), intact.script), None).finish()
    assert (run.exit_code, run.stdout) == (0, intact.stdout), run.stderr
    lost = {gap["part"] for gap in run.events("gap") if f"{name}_gone" in gap["message"]}
    assert lost, run.stderr
    assert "turned off" not in run.stderr or "reading modules" in lost, run.stderr

    # A number may be absent, but never wrong.
    for step, whole in zip(run.events("step"), intact.events("step"), strict=True):
        numbers = {"loss", "gradNorm", "unclippedGradNorm", "lossScale", "skipped"} & step.keys()
        assert {key: step[key] for key in numbers} == {key: whole[key] for key in numbers}
        assert "loss" in step or "reading modules" in lost
    if "reading modules" not in lost:
        (found,) = run.findings
        assert found["step"] == 3
        assert found["kind"] == ("non-finite" if lost & TRACING else "overflow")


WORKERS = """
import torch, torch.multiprocessing as mp

def worker(rank):
    torch.distributed.init_process_group("gloo", "file:store", rank=0, world_size=1)
    model = torch.nn.Linear(2, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    opt.step()
    print("trained")

if __name__ == "__main__":
    mp.start_processes(worker, nprocs=1, start_method="fork")
"""


@pytest.mark.parametrize(
    "name", ["_bootstrap", "_target", "_args", "_update_default_pg", "_run_module_as_main"]
)
def test_without_one_that_starts_or_follows_processes(tmp_path, name):
    (probe_without(name, tmp_path) / "job.py").write_text(WORKERS)
    command = [sys.executable, "-m", "ulpscope", "-m", "job"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    assert name in done.stderr
