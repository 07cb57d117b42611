"""Precision profiles of models whose weights or layers are spread over ranks."""

import json

import pytest

from editor import Editor
from ranks import ranks_of
from sharded import job
from trainer import wait_for

# Every layout gets the same batch and the same bfloat16 weights. The marked line loses most bits.
SCRIPT = """
class Cancels(Layer):
    def forward(self, x, divisor, gain):
        hidden = self.up(self.norm(x))
        hidden = (hidden + 100) - 100  # cancels
        return x + self.down(hidden * hidden.detach().sigmoid())

class Whole(Net):
    def forward(self, tokens, fault=None):
        x = self.embed(tokens)
        x = x if self.mesh is None else distribute(x, Replicate(), Shard(1))
        for layer in self.layers:
            x = layer(x, 1, 1)
        x = x if self.mesh is None else distribute(x, Shard(1), Replicate())
        return self.head(x)

def distribute(x, given, wanted):
    whole = torch.distributed.tensor.DTensor.from_local(x, model.mesh, [given])
    return whole.redistribute(placements=[wanted]).to_local()

model = Whole(Cancels).bfloat16()
model.head.weight, model.mesh = nn.Parameter(model.embed.weight.detach().clone()), None
{}
run(model, None, 0, replica=0)
"""
LAYOUTS = {
    "fsdp2": ("fsdp2(model)", 2),
    "tensor": ("tensor_parallel(model, mesh_of(2))", 2),
    "sequence": ("model.mesh = mesh_of(2); sequence_parallel(model, model.mesh)", 2),
    "vocabulary": (
        "whole = Replicate()\n"
        "plan = dict(embed=RowwiseParallel(input_layouts=whole), "
        "head=ColwiseParallel(output_layouts=whole))\n"
        "parallelize_module(model, mesh_of(2), plan)",
        2,
    ),
    "fsdp2-tensor": (
        "mesh = mesh_of(2, 2); fsdp2(tensor_parallel(model, mesh['tp']), mesh['dp'])",
        4,
    ),
}
# Without the probe: each gradient's error in the live layout, against the whole model in float32.
MEASURES = """
def gradients_of(net):
    torch.manual_seed(0)
    net(torch.randint(21, (2, 4))).float().square().mean().backward()
    whole = lambda it: it.full_tensor() if hasattr(it, "full_tensor") else it
    return {name: whole(it.grad).float() for name, it in net.named_parameters()}

low, true = gradients_of(model), gradients_of(wide)
model.zero_grad()
errors = {name: float((low[name] - it).norm() / it.norm()) for name, it in true.items()}
rank or __import__("json").dump(errors, open("errors.json", "w"))
"""
AT_0 = ["--no-audits", "--profile-at", "0"]


def script_of(layout, before="", after="", **options):
    make, count = LAYOUTS[layout]
    return job(SCRIPT.format(f"{before}\n{make}\n{after}"), count, **options)


def profiles_of(run):
    return [it for record in ranks_of(run) for it in record.events("profile")]


def blamed(profile):
    return [it["line"] for it in profile["remedy"]["lines"]]


def assert_same_bits(run, plain):
    assert sorted(run.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_profile_is_that_of_the_unsharded_model(train, layout):
    run = train(script_of(layout), AT_0)
    assert len(profiles_of(run)) == 1, run.stderr
    assert "not profiled" not in run.stderr
    (split,) = profiles_of(run)
    (whole,) = profiles_of(train(job(SCRIPT.format(""), 1), AT_0))
    assert blamed(split) == blamed(whole) == [run.line_of("# cancels")]
    assert split["error"] == pytest.approx(whole["error"], rel=0.05)
    assert split["floor"] == pytest.approx(whole["floor"], rel=0.3)
    plain = train(
        script_of(layout, "wide = __import__('copy').deepcopy(model).float()", MEASURES), None
    )
    assert_same_bits(run, plain)
    errors = {it["name"]: it["error"] for it in split["weights"]}
    assert errors == pytest.approx(json.loads((plain.folder / "errors.json").read_text()), rel=0.03)


ZERO_3 = """
os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE="2", LOCAL_RANK=str(rank), RANK=str(rank))
import deepspeed, sys
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile C++.
zero = dict(stage=3, stage3_param_persistence_threshold=20, reduce_bucket_size=1000)
config = dict(train_micro_batch_size_per_gpu=2, zero_optimization=zero, bf16=dict(enabled=True))
opt = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)

def run(*_, replica):
    torch.manual_seed(replica)
    for _ in range(3):
        engine.backward(engine(torch.randint(21, (2, 4))).float().square().mean())
        engine.step()
    tell(nn.ParameterList(it.ds_tensor for it in model.parameters()))
"""
FSDP_1 = """
policy, cpu = wrap.ModuleWrapPolicy([Layer]), torch.device("cpu")
model = FullyShardedDataParallel(model{}, auto_wrap_policy=policy, device_id=cpu, {})
"""
# Their gradients are flat shards, which `MEASURES` cannot read.
FLAT = {
    "fsdp1": FSDP_1.format("", ""),
    "fsdp1-mixed": FSDP_1.format(
        ".float()", "use_orig_params=True, mixed_precision=MixedPrecision(torch.bfloat16)"
    ),
    "zero-3": ZERO_3,
}


@pytest.mark.parametrize("layout", FLAT)
def test_flat_shards_give_the_unsharded_models_profile(train, layout):
    script = job(SCRIPT.format(FLAT[layout]))
    run = train(script, AT_0)
    assert len(profiles_of(run)) == 1, run.stderr
    (split,) = profiles_of(run)
    assert blamed(split) == [run.line_of("# cancels")]
    measured = f"wide = __import__('copy').deepcopy(model).float()\n{MEASURES}"
    if layout == "zero-3":  # Its own `linear` rounds the product before it adds the bias.
        measured = f"F.linear = lambda x, w, b: x @ w.T + (0 if b is None else b)\n{measured}"
    whole = train(job(SCRIPT.format(measured), 1), None)
    errors = {it["name"]: it["error"] for it in split["weights"]}
    assert errors == pytest.approx(json.loads((whole.folder / "errors.json").read_text()), rel=0.03)
    told = lambda it: sorted(line for line in it.stdout.splitlines() if line[:2] in ("0 ", "1 "))  # noqa: E731
    assert told(run) == told(train(script, None)) != []


@pytest.mark.parametrize("layout", [*LAYOUTS, *FLAT])
def test_a_healthy_twin_has_no_line_blamed(train, layout):
    script = job(SCRIPT.format(FLAT[layout])) if layout in FLAT else script_of(layout)
    run = train(script.replace("(hidden + 100) - 100", "hidden"), AT_0)
    assert len(profiles_of(run)) == 1, run.stderr
    (profile,) = profiles_of(run)
    assert "remedy" not in profile
    assert 0 < profile["error"] < 0.02


def test_operations_that_do_not_fit_run_in_parts(train):
    before = ["import tampering; tampering.profile_in_parts(100)", "pass"]
    parts, whole = (profiles_of(train(script_of("tensor", it), AT_0))[0] for it in before)
    assert blamed(parts) == blamed(whole)
    assert parts["error"] == pytest.approx(whole["error"], rel=0.02)


def waiting(start, layout, breakpoints):
    wait = "while not os.path.exists('go'): time.sleep(0.02)"
    run = start(script_of(layout, wait), ["--no-audits"])
    wait_for(lambda: len(ranks_of(run)) == LAYOUTS[layout][1])
    return run, [Editor.attach(it, breakpoints) for it in ranks_of(run)]


@pytest.mark.parametrize("layout", ["tensor", "fsdp2-tensor"])
def test_any_rank_can_profile_a_stopped_step(start, train, layout):
    run, editors = waiting(start, layout, [{"on": "layer", "layer": "head"}])
    (run.folder / "go").touch()
    for editor in editors:
        editor.next_event("stopped")
    assert editors[-1].ask("profileStop") == {"step": 0}
    assert blamed(editors[-1].next_event("profile")) == [run.line_of("# cancels")]
    for editor in editors:
        editor.ask("leave")
    assert_same_bits(run.finish(), train(script_of(layout), None))


def test_an_editor_can_ask_one_rank_of_a_running_job(start):
    run, editors = waiting(start, "tensor", False)
    editors[1].ask("profile")
    (run.folder / "go").touch()
    assert run.finish().exit_code == 0, run.stderr
    (profile,) = ranks_of(run)[1].events("profile")
    assert (profile["step"], blamed(profile)) == (2, [run.line_of("# cancels")])


@pytest.mark.parametrize(
    ("layout", "absence", "reason"),
    [
        ("tensor", "join_no_replay()", "one did not come"),
        ("fsdp2", "freeze_in_a_joint_replay(4)", "stopped answering"),
    ],
)
def test_a_rank_that_does_not_come_neither_hangs_nor_changes_the_job(
    train, layout, absence, reason
):
    run = train(
        script_of(layout, f"import tampering; rank and tampering.{absence}", timeout=16), AT_0
    )
    assert profiles_of(run) == []
    assert reason in run.stderr
    assert_same_bits(run, train(script_of(layout), None))


def test_a_profile_is_given_up_at_half_of_the_collective_timeout(train):
    slow = "import tampering; tampering.let_profiles_take(61)"
    run = train(script_of("tensor", slow, timeout=120), AT_0)
    assert profiles_of(run) == []
    assert "too near to the job's collective timeout" in run.stderr


# As in torch's tutorial, each rank has its own count of heads, so no rank could run the whole.
ATTENTION = """
from torch.distributed.tensor.parallel import loss_parallel

class Attention(Layer):
    heads = 4 // dist.get_world_size()

    def forward(self, x, divisor, gain):
        q = self.up(self.norm(x)).view(2, 4, self.heads, 8).transpose(1, 2)
        q = (q + 100) - 100  # cancels
        mixed = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return x + self.down(mixed.transpose(1, 2).flatten(2))

model = Net(Attention, lambda *args: checkpoint(*args, use_reentrant=False))
model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
if dist.get_world_size() > 1:
    tensor_parallel(model, mesh := mesh_of(2))
    parallelize_module(model.head, mesh, ColwiseParallel(use_local_output=False))
opt = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
for _ in range(2):
    tokens = torch.randint(21, (2, 4))
    with loss_parallel():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(tokens)
        F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1).flatten()).backward()
    opt.step(), opt.zero_grad()
"""


def test_attention_under_autocast_with_checkpoints_dropout_and_a_parallel_loss(train):
    runs = [train(job(ATTENTION, count), ["--no-audits", "--profile-at", "1"]) for count in (2, 1)]
    assert [len(profiles_of(it)) for it in runs] == [1, 1], runs[0].stderr
    (split,), (whole,) = map(profiles_of, runs)
    assert split["lines"][0]["line"] == whole["lines"][0]["line"] == runs[0].line_of("# cancels")
    assert split["error"] == pytest.approx(whole["error"], rel=0.1)
