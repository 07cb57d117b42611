"""What only a GPU can show. run.py has the order.

With `--device cpu` some are rehearsed, over gloo and in Triton's interpreter.
"""

import textwrap

import pytest

from trainer import DEVICE

MODEL = """
import os, warnings
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.drop = nn.Linear(64, 128), nn.Dropout(0.1)
        self.up, self.head = nn.Linear(128, 128), nn.Linear(128, 16)

    def forward(self, x, labels, gain):
        x = self.up(self.drop(self.stem(x)))
        logits = self.head(x / gain.to(x.dtype)[:, None])  # origin
        return dict(loss=F.cross_entropy(logits.float(), labels), logits=logits)

model = Model().to(device=DEVICE)
x, gain = torch.randn(8 * 32, 64), torch.ones(8 * 32)
gain[3 * 32 + 5] = 0.0 if BROKEN else 1.0
rows = [dict(x=x[i], labels=x[i, :16].argmax(), gain=gain[i]) for i in range(len(x))]
batches = [{k: v.to(DEVICE) for k, v in b.items()} for b in torch.utils.data.DataLoader(rows, 32)]

def fit(called):
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in batches:
        opt.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = called(**batch)["loss"]
        loss.backward()
        opt.step()
"""

FINGERPRINT = """
local = [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]
print([p.double().sum().item() for p in local], torch.rand(1, device=DEVICE).item())
"""

TRAINER = """
    from transformers import Trainer, TrainingArguments
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=16, gradient_accumulation_steps=2, {}=True, max_steps=8,
        train_sampling_strategy="sequential", disable_tqdm=True, save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=rows).train()
"""

NCCL = """
    store = torch.distributed.FileStore("store", 1)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
"""

LOOPS = {
    "Trainer in float16": TRAINER.format("fp16"),
    "Trainer in bfloat16": TRAINER.format("bf16"),
    "inductor": "fit(torch.compile(model))",
    "inductor on blocks": "model.up.compile(); model.head.compile(); fit(model)",
    "inductor with CUDA graphs": "fit(torch.compile(model, mode='reduce-overhead'))",
    "DDP over NCCL": f"{NCCL}\n    fit(nn.parallel.DistributedDataParallel(model))",
    "FSDP2 over NCCL": f"""{NCCL}
    from torch.distributed.fsdp import fully_shard
    mesh = torch.distributed.init_device_mesh(DEVICE, (1,))
    fully_shard(model.up, mesh=mesh)
    fit(fully_shard(model, mesh=mesh))
    """,
    "a side stream": """
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            fit(model)
        torch.cuda.synchronize()
    """,
    "torchao's fp8": """
        from torchao.float8 import convert_to_float8_training
        convert_to_float8_training(model, module_filter_fn=lambda _, name: name == "up")
        fit(model)
    """,
}


def script(loop, broken=False):
    return f"BROKEN, DEVICE = {broken}, {DEVICE!r}\n{MODEL}{textwrap.dedent(loop)}\n{FINGERPRINT}"


@pytest.mark.parametrize("name", LOOPS)
def test_a_healthy_run_is_quiet_and_unchanged(train, name):
    watched = train(script(LOOPS[name]))
    assert watched.findings == []
    assert [event["step"] for event in watched.events("step")] == list(range(8))
    bare = train(script(LOOPS[name]), None)
    assert watched.stdout.splitlines()[-1] == bare.stdout.splitlines()[-1]


@pytest.mark.parametrize("name", LOOPS)
def test_the_origin_is_found(train, name):
    run = train(script(LOOPS[name], broken=True))
    assert [(f["kind"], f["step"], f["line"]) for f in run.findings] == [
        ("invalid-operation", 3, run.line_of("# origin"))
    ]
    (measured,) = [event for event in run.events("layers") if event["step"] == 3]
    (head,) = [layer for layer in measured["layers"] if layer["module"] == "head"]
    assert head["inputs"][0]["nan"] + head["inputs"][0]["inf"] == 128


def test_a_graph_of_adam_warmed_up_on_a_stream_is_counted_and_unchanged(train):
    loop = """
        opt = torch.optim.AdamW(model.parameters(), capturable=True)
        def step():
            model(**batches[0])["loss"].backward()
            opt.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                opt.zero_grad()
                step()
        torch.cuda.synchronize()
        opt.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        for _ in range(3):
            graph.replay()
    """
    watched = train(script(loop))
    assert [(it["step"], "loss" in it) for it in watched.events("step")] == [
        (n, True) for n in range(6)
    ]
    assert watched.findings == []
    assert watched.stdout == train(script(loop), None).stdout


TRITON = """
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))
import triton, triton.language as tl

@triton.jit
def scaled(source, gains, target, launches, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    at = row * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(source + at) / tl.load(gains + row))
    tl.store(launches + row, tl.load(launches + row) + 1)

launches = torch.zeros(32, device=DEVICE)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(gain)
        result = torch.empty_like(x)
        scaled[(len(x),)](x, gain, result, launches, WIDTH=x.shape[1])  # kernel
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0][:, None], None

def forward(self, x, labels, gain):
    x = Scale.apply(self.up(self.drop(self.stem(x))).float(), gain)
    return dict(loss=F.cross_entropy(self.head(x).float(), labels))

Model.forward = forward
fit(model)
print(launches.sum().item())
"""


@pytest.mark.parametrize("flags", [[], ["--no-audits"]], ids=["traced live", "replayed"])
def test_a_triton_kernel_is_blamed_and_its_writes_are_undone(train, flags):
    source = script(TRITON, broken=True)
    run = train(source, flags)
    (found,) = run.findings
    assert (found["step"], found["line"]) == (3, run.line_of("# kernel"))
    # The interpreter hands its results back by a copy, which a replay sees.
    assert found["kind"] == "opaque-kernel" or (DEVICE, found["op"]) == ("cpu", "copy")
    assert run.stdout == train(source, None).stdout


def test_a_healthy_triton_kernel_is_quiet_and_unchanged(train):
    watched = train(script(TRITON))
    assert watched.findings == []
    assert watched.stdout == train(script(TRITON), None).stdout


@pytest.mark.parametrize(("flags", "most"), [(["--no-audits"], 1), ([], 8)])
def test_syncs_do_not_grow_with_the_layers(train, flags, most):
    counting = """
        import warnings
        model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(40)]).cuda()
        opt, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(4, 8).cuda()
        for step in range(5):
            torch.cuda.set_sync_debug_mode(int(step > 1))
            with warnings.catch_warnings(record=True) as syncs:
                warnings.simplefilter("always")
                opt.zero_grad()
                with torch.autocast("cuda", torch.float16):
                    loss = model(x).square().mean() * 1024
                loss.backward()
                opt.step()
            print(len(syncs))
    """
    assert 1 <= max(map(int, train(counting, flags).stdout.split()[2:])) <= most


@pytest.mark.parametrize(("sizes", "exit_code"), [("48, 32", 0), ("40, 32", 1), ("48, 24", 1)])
def test_fp8_kernels_refuse_what_the_static_rule_says(start, sizes, exit_code):
    layer = f"""
        from torchao.float8 import convert_to_float8_training
        model = convert_to_float8_training(nn.Sequential(nn.Linear({sizes})).cuda().bfloat16())
        x = torch.randn(32, model[0].in_features).cuda().bfloat16().requires_grad_()
        model(x).sum().backward()
    """
    run = start(layer, None).finish()
    assert (run.exit_code, "divisible by 16" in run.stderr) == (exit_code, bool(exit_code))


TF32 = """
    import copy
    torch.backends.cudnn.deterministic = True
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Flatten(), nn.Tanh(), nn.Linear(896, 16)).cuda()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)

    def gradients(model, x):
        model.zero_grad()
        F.cross_entropy(model(x), x[:, 0].argmax(-1)).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    for step in range(3):
        x = torch.randn(256, 64, 16).cuda()
        exact = gradients(copy.deepcopy(model).double(), x.double()) if MEASURES else None
        rounded = gradients(model, x)
        opt.step()
        print(((rounded - exact).norm() / exact.norm()).item() if MEASURES else "")
"""


@pytest.mark.parametrize(
    "setting",
    [
        "pass",  # Convolutions use it by default.
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_a_profile_of_tf32_gives_the_error_against_float64(train, setting):
    errors = train(f"\n    MEASURES = True; {setting}{TF32}", None).stdout.split()
    run = train(f"\n    MEASURES = False; {setting}{TF32}", ["--profile-at=1"])
    (profile,) = [it for it in run.events("profile") if it["step"] == 1]
    assert (profile["dtypes"], profile["faithful"], run.findings) == (["tf32"], True, [])
    assert profile["error"] == pytest.approx(float(errors[1]), rel=0.15)
    assert profile["error"] > 1e-5
