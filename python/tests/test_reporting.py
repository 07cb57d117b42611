"""What the probe reports equals what the trainer itself sees."""

import json
import subprocess
import sys

import pytest

from trainer import FIXTURES

SCALED = """
    import json
    model = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 2))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2, fused={fused})
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=5)
    for step in range(20):
        opt.zero_grad()
        total = 0.0
        for _ in range(2):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 2)) / 2
            scaler.scale(loss).backward()
            total += loss.item()
        scale = scaler.get_scale()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
        norm = gradients.double().norm().item() / scale
        if {clip}:
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(opt)
        scaler.update()
        print(json.dumps([total, norm, scale, scaler.get_scale() < scale]))
"""


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_steps_under_a_scaler(train, fused, clip):
    run = train(SCALED.format(fused=fused, clip=clip))
    truth = [json.loads(line) for line in run.stdout.splitlines()]
    assert {skipped for *_, skipped in truth} == {True, False}
    for number, (event, (loss, norm, scale, skipped)) in enumerate(
        zip(run.events("step"), truth, strict=True)
    ):
        assert (event["step"], event["loss"], event["lossScale"]) == (number, loss, scale)
        assert event.get("skipped", False) == skipped
        if not skipped:
            assert event["gradNorm"] == pytest.approx(0.01 if clip else norm, rel=1e-4)
            assert event.get("unclippedGradNorm") == (pytest.approx(norm, 1e-4) if clip else None)
    assert run.findings == []


def test_a_layers_dtypes_and_ranges(train):
    run = train("""
        import json
        class Norm(nn.Module):
            def forward(self, x):
                return (x.float() * x.float().square().mean().rsqrt()).to(x.dtype)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), Norm())
        opt = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        span = lambda t: [t.min().item(), t.max().item()]
        for step in range(2):
            x = torch.randn(5, 4)
            with torch.autocast("cpu", dtype=torch.float16):
                before_relu = F.linear(x, model[0].weight, model[0].bias)
                loss = model(x).float().mean()
            opt.zero_grad()
            scaler.scale(loss).backward()
            truth = [span(before_relu), span(model[0].weight), span(model[0].weight.grad / 256)]
            scaler.step(opt)
            scaler.update()
        print(json.dumps(truth))
    """)
    (event,) = [event for event in run.events("layers") if event["step"] == 1]
    _, linear, relu, norm = event["layers"]
    weight = linear["parameters"][0]
    measured = [[t["min"], t["max"]] for t in (linear["outputs"][0], weight, weight["gradient"])]
    for got, expected in zip(measured, json.loads(run.stdout), strict=True):
        assert got == pytest.approx(expected, rel=1e-8)
    assert relu["inputs"][0]["min"] == linear["outputs"][0]["min"] < 0
    assert [layer["compute"] for layer in (linear, norm)] == ["float16", "float32"]
    assert [norm["outputs"][0]["dtype"], linear["outputGradient"]["dtype"]] == ["float16"] * 2
    assert [(s["name"], s["dtype"]) for s in weight["state"]][1:] == [
        ("exp_avg", "float32"),
        ("exp_avg_sq", "float32"),
    ]


def test_two_optimizers_share_a_step_and_a_rebuilt_one_goes_on(train):
    run = train("""
        def build():
            models = nn.Linear(2, 2), nn.Linear(2, 2)
            return [(model, torch.optim.SGD(model.parameters(), lr=0.1)) for model in models]
        pairs = build()
        for step in range(3):
            if step == 2:
                pairs = build()
            for model, opt in pairs:
                model(torch.ones(2)).sum().backward()
                opt.step()
    """)
    steps = [(event["step"], event.get("optimizer", 0)) for event in run.events("step")]
    assert steps == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
    assert [event["model"] for event in run.events("model")][:2] == ["Linear", "Linear 2"]


def test_checkpoints_but_not_samples_or_buffers(train):
    run = train("""
        import io
        from safetensors.torch import load_file, save_file
        class Samples(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return torch.load("state.pt")
        model = nn.Linear(2, 2)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.save(model.state_dict(), "state.pt")  # first
        model(torch.ones(2)).sum().backward()
        opt.step()
        save_file(model.state_dict(), "model.safetensors")
        with open("open.pt", "wb") as file:
            torch.save(opt.state_dict(), f=file)
        torch.save(model.state_dict(), io.BytesIO())
        Samples()[0], torch.load("state.pt"), load_file("model.safetensors")
    """)
    events = run.events("checkpoint")
    assert [(e["action"], e["path"], e["step"]) for e in events] == [
        ("save", str(run.folder / "state.pt"), 0),
        ("save", str(run.folder / "model.safetensors"), 1),
        ("save", str(run.folder / "open.pt"), 1),
        ("load", str(run.folder / "state.pt"), 1),
        ("load", str(run.folder / "model.safetensors"), 1),
    ]
    assert events[0]["line"] == run.line_of("# first")


def test_watch_is_the_explicit_way(train):
    script = """
        import ulpscope
        model = nn.ModuleDict({"encoder": nn.Linear(2, 2)})
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        ulpscope.watch(model, opt, name="Mine", dir="run", on_fault="exit")
        for value in (1.0, torch.nan, 1.0):
            model["encoder"](torch.full((2,), value)).sum().backward()
            opt.step()
    """
    run = train(script, None, exit_code=3)
    (found,) = run.findings
    assert (found["model"], found["module"], found["step"]) == ("Mine", "encoder", 1)


def test_a_script_that_never_steps_is_not_called_healthy(train):
    assert [gap["part"] for gap in train("nn.Linear(2, 2)(torch.ones(2))").events("gap")] == [
        "steps"
    ]


def test_from_a_fresh_interpreter(tmp_path):
    script = FIXTURES / "cases" / "steady_overflow.py"
    command = [sys.executable, "-m", "ulpscope", "--on-fault", "exit", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 3
    assert "step 28: The matrix product in blocks.2.down overflowed float16" in done.stderr


def test_torchrun_ranks_share_a_folder_and_keep_their_layer_names(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    x = torch.full((2,), torch.nan if (step, dist.get_rank()) == (2, 1) else 1.0)
    model(x).sum().backward()
    opt.step()
dist.destroy_process_group()
""")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *loopback, "-m", "ulpscope", "train.py"], cwd=tmp_path, check=True)
    (run_dir,) = (tmp_path / ".ulpscope" / "runs").iterdir()
    _, second = ([json.loads(x) for x in path.open()] for path in sorted(run_dir.iterdir()))
    found = next(event["finding"] for event in second if event["type"] == "finding")
    assert (found["rank"], found["step"], found["module"]) == (1, 2, "0")


def test_layers_have_the_lines_that_define_and_call_them(train):
    run = train(FIXTURES / "cases" / "steady_overflow.py")

    def line_of_down(event):
        return next(
            layer["line"] for layer in event["layers"] if layer["module"] == "blocks.2.down"
        )

    assert line_of_down(run.events("model")[0]) == run.line_of("self.down =")
    assert set(map(line_of_down, run.events("layers"))) == {run.line_of("self.down(h)")}
