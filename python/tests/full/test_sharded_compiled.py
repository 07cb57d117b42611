"""Compiled blocks of a model that is spread over ranks, as torchtitan has them."""

import pytest

from compiling import SETUP
from ranks import findings_of, ranks_of
from sharded import assert_one_origin, job

# A block takes its factor as a tensor, since another number would make it compile again.
SCRIPT = """
class Attends(Layer):
    def forward(self, x, gain):
        hidden = self.up(self.norm(x))
        {middle}
        return x + self.down(hidden)

class Gained(Net):
    def forward(self, tokens, fault=None):
        x = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            x = layer(x, torch.tensor({bad} if fault and index == 1 else 1.0))
        return self.head(x)

def mend(optimizer, *_):
    # Lets training go on after the probe has seen a bad gradient.
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.to_local().nan_to_num_(0, 0, 0)

from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(mend)
model = Gained(Attends)
{layout}
run(model, {fault}, dist.get_world_size() - 1, rank // {width})
os.write(1, f"{{rank}} {{dict(counters['stats'])}} {{dict(counters['graph_break'])}}\\n".encode())
"""
IN_PLACE = "for layer in model.layers: layer.compile(fullgraph=True, **OPTIONS)"
WRAPPED = "model.layers = nn.ModuleList(torch.compile(it, **OPTIONS) for it in model.layers)"
# name: the code that spreads `model`, the count of ranks, and the ranks in each replica
LAYOUTS = {
    "fsdp2": ("{}\nfsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))", 2, 1),
    "fsdp2-tensor": (
        "mesh = mesh_of(2, 2); tensor_parallel(model, mesh['tp'])\n{}\nfsdp2(model, mesh['dp'])",
        4,
        2,
    ),
}


def script_of(layout, way, middle="", before="", bad=None, **options):
    spread, count, width = LAYOUTS[layout]
    parts = {"layout": spread.format(way), "width": width, "bad": bad, "fault": bad is not None}
    return job(f"{SETUP}{before}{SCRIPT.format(middle=middle, **parts)}", count, **options)


def ranges(record):
    keys = ("module", "compute", "inputs", "outputs", "outputGradient")
    first = record.events("layers")[0]
    return first["step"], [[layer.get(key) for key in keys] for layer in first["layers"]]


def assert_unchanged(run, plain):
    """It has the same weights, random state, graphs and graph breaks."""
    assert sorted(run.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []


@pytest.mark.parametrize(
    ("layout", "way"),
    [("fsdp2", WRAPPED), ("fsdp2-tensor", WRAPPED), ("fsdp2", IN_PLACE)],
    ids=["fsdp2", "fsdp2-tensor", "fsdp2-in-place"],
)
def test_it_has_the_ranges_of_eager_code_and_runs_as_before(train, layout, way):
    run, eager = train(script_of(layout, way)), train(script_of(layout, ""))
    assert [it.events("gap") for it in ranks_of(run)] == [[]] * LAYOUTS[layout][1]
    assert list(map(ranges, ranks_of(run))) == list(map(ranges, ranks_of(eager)))
    assert_unchanged(run, train(script_of(layout, way), None))


def test_a_silent_fault_in_a_block_is_found(train):
    middle = "hidden = hidden + torch.arange(4096).bfloat16().mean() * 0  # planted"
    run = train(script_of("fsdp2", WRAPPED, middle))
    places = {(it["kind"], it["step"], it["line"]) for it in findings_of(run)}
    assert places == {("integer-collision", 0, run.line_of("# planted"))}


def steps_with_inner_ranges(record):
    layers = ((it["step"], layer) for it in record.events("layers") for layer in it["layers"])
    return [step for step, it in layers if it["module"] == "layers.1.up" and "outputs" in it]


# An audit fetches 6 blocks, and the first meeting 2.
SLOW_LINK = """
import tampering; let_pass = tampering.slow_down_the_link({per_block})
def run(model, *_):
    opt = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    for step in range({steps}):
        model(torch.randint(21, (2, 4))).float().square().mean().backward()
        held = let_pass({step_seconds})
        opt.step()
        opt.zero_grad()
        rank or print("held", let_pass(0) - held)
"""


def slow_run(train, layout, per_block, steps, step_seconds):
    """Returns the run, and the seconds for which each step's audit held the job."""
    slow = SLOW_LINK.format(per_block=per_block, steps=steps, step_seconds=step_seconds)
    run = train(script_of(layout, WRAPPED, before=slow))
    lines = [line.split() for line in run.stdout.splitlines()]
    return run, [float(line[1]) for line in lines if line[0] == "held"]


def test_on_a_slow_link_one_rank_is_audited_once_the_steps_have_paid_for_it(train):
    run, _ = slow_run(train, "fsdp2-tensor", 2, steps=6, step_seconds=1200)
    assert list(map(steps_with_inner_ranges, ranks_of(run))) == [[4], [], [], []]
    assert [it.events("gap") for it in ranks_of(run)] == [[]] * 4


def test_audits_keep_to_their_share_of_the_time_though_the_second_step_is_slow(train):
    _, held = slow_run(train, "fsdp2", 2, steps=34, step_seconds="2500 if step == 1 else 400")
    assert [it for it in held[1:] if it][:3] == [12] * 3
    assert sum(held) <= 0.0065 * (2500 + 400 * 33)


def test_a_link_that_is_too_slow_gets_no_audit(train):
    run, held = slow_run(train, "fsdp2", 20, steps=4, step_seconds=1e6)
    assert held == [40, 0, 0, 0]
    for record in ranks_of(run):
        assert ["for over 60 s" in it["message"] for it in record.events("gap")] == [True]


def test_a_rank_that_does_not_come_ends_the_meetings_and_changes_nothing(train):
    absent = "import tampering; rank and tampering.join_no_meeting()\n"
    run = train(script_of("fsdp2", WRAPPED, before=absent, timeout=40))
    assert ["one did not come" in it["message"] for it in ranks_of(run)[0].events("gap")] == [True]
    assert_unchanged(run, train(script_of("fsdp2", WRAPPED), None))


# Each backend has a formula that overflows once the block's factor is large.
MISMATCHES = {
    "forward": (
        "def naive(x, axis, _): return x.exp() / x.exp().sum(axis, keepdim=True)\n"
        "OPTIONS = replacing(aten._softmax.default, naive)\n",
        "hidden = (hidden * gain).softmax(-1)  # planted",
    ),
    "backward": (
        "def naive(gradient, x, *_): return gradient * x.exp() / (1 + x.exp())\n"
        "OPTIONS = replacing(aten.softplus_backward.default, naive, backward=True)\n",
        "hidden = F.softplus(hidden * gain)  # planted",
    ),
}


@pytest.mark.parametrize(
    ("layout", "phase"), [("fsdp2", "forward"), ("fsdp2", "backward"), ("fsdp2-tensor", "forward")]
)
def test_a_compiler_mismatch_gets_its_rank_and_line(train, layout, phase):
    backend, middle = MISMATCHES[phase]
    script = script_of(layout, WRAPPED, middle, backend, bad=1e3, timeout=240)
    run = train(script, ["--no-audits"])
    found = assert_one_origin(run, phase, LAYOUTS[layout][1] - 1, marker="# planted")
    assert found["kind"] == "compiler-mismatch"
    weights = [sorted(it.stdout.splitlines())[::2] for it in (run, train(script, None))]
    assert weights[0] == weights[1]


def test_a_fault_that_eager_code_shares_is_not_blamed_on_the_compiler(train):
    middle = "hidden = (hidden.square().add(1) * gain).sqrt()  # planted"
    run = train(script_of("fsdp2", WRAPPED, middle, bad=0.0, timeout=240), ["--no-audits"])
    assert assert_one_origin(run, "backward", 1, marker="# planted")["kind"] == "singular-gradient"
