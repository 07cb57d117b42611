"""Precision profiles of models that make their own collectives, in custom autograd functions."""

import json

import pytest

from editor import Editor
from ranks import ranks_of
from sharded import job
from trainer import wait_for

# Each layout is cut from the same whole model. With one rank, nothing is cut.
SCRIPT = """
count = dist.get_world_size()

def function(name, forward, backward):
    def ahead(ctx, x):
        return forward(x)

    def back(ctx, gradient):
        return backward(gradient)

    methods = dict(forward=staticmethod(ahead), backward=staticmethod(back))
    return type(name, (torch.autograd.Function,), methods).apply if count > 1 else lambda x: x

def summed(x):
    dist.all_reduce(x := x.contiguous())
    return x

def gathered(x):
    parts = [torch.empty_like(x) for _ in range(count)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)

def scattered(x):
    dist.reduce_scatter(own := torch.empty_like(x.chunk(count)[0]), list(x.chunk(count)))
    return own

def swapped(x):
    dist.all_to_all_single(other := torch.empty(x.shape, dtype=x.dtype), x.contiguous())
    return other

same, mine = lambda x: x, lambda x: x.chunk(count)[rank].clone()
copy, reduce = function("Copy", same, lambda x: summed(x.clone())), function("Reduce", summed, same)
gather, scatter = function("Gather", gathered, scattered), function("Scatter", scattered, gathered)
cut, join = function("Cut", mine, gathered), function("Join", gathered, mine)
swap = function("Swap", swapped, swapped)

class Split(Layer):
    def forward(self, x):
        x = cut(x) if LAYOUT == "sequence" else x
        hidden = self.up((gather if LAYOUT == "sequence" else copy)(self.norm(x)))
        hidden = (hidden + SHIFT) - SHIFT  # cancels
        hidden = F.linear(activate(hidden), self.down.weight)
        x = x + (scatter if LAYOUT == "sequence" else reduce)(hidden) + self.down.bias
        return join(x) if LAYOUT == "sequence" else x

class Experts(Layer):
    def forward(self, x):
        # Each sample's first half goes to one expert, and its second half to the other.
        hidden = swap(self.norm(x).unflatten(1, (2, 2)).transpose(0, 1).contiguous())
        experts = self.up.weight.unflatten(0, (-1, 16)).transpose(1, 2)[:, None]
        hidden = (hidden @ experts + SHIFT) - SHIFT  # in an expert
        return x + swap(activate(hidden)).transpose(0, 1).flatten(1, 2)

class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(21, 16), nn.Linear(16, 21, bias=False)
        self.layers = nn.Sequential(*((Experts if LAYOUT == "experts" else Split)() for _ in "ab"))
        for layer in self.layers:
            layer.up.weight.data = mine(layer.up.weight.data)
            layer.up.bias.data = mine(layer.up.bias.data)
            layer.down.weight.data = mine(layer.down.weight.data.T).T.contiguous()

    def forward(self, tokens, fault=None):
        tokens = mine(tokens) if LAYOUT == "experts" else tokens
        return self.head(self.layers(self.embed(tokens)))

activate, SHIFT, LAYOUT = F.silu, 100, {layout!r}
{change}
model = Whole().bfloat16()
{after}
run(model, None, 0, replica=0)
"""
# Without the probe: the errors of the whole model's gradients, against float32's.
MEASURES = """
def gradients_of(net):
    torch.manual_seed(0)
    net(torch.randint(21, (2, 4))).float().square().mean().backward()
    return torch.cat([it.grad.float().flatten() for it in net.parameters() if it.grad is not None])

low, true = gradients_of(Whole().bfloat16()), gradients_of(Whole().bfloat16().float())
__import__("json").dump(float((low - true).norm() / true.norm()), open("error.json", "w"))
"""
AT_0 = ["--no-audits", "--profile-at", "0"]


def script_of(layout, change="", after="", count=2, **options):
    return job(SCRIPT.format(layout=layout, change=change, after=after), count, **options)


def profiles_of(run):
    return [it for record in ranks_of(run) for it in record.events("profile")]


def blamed(profile):
    return [it["line"] for it in profile.get("remedy", {"lines": []})["lines"]]


def assert_same_bits(run, plain):
    assert sorted(run.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []


@pytest.mark.parametrize("shift", [100, 0])
@pytest.mark.parametrize("layout", ["tensor", "sequence", "experts"])
def test_the_error_is_that_of_the_whole_model(train, layout, shift):
    change = f"SHIFT = {shift}"
    run = train(script_of(layout, change), AT_0)
    assert len(profiles_of(run)) == 1, run.stderr
    (profile,) = profiles_of(run)
    line = run.line_of("# in an expert" if layout == "experts" else "# cancels")
    assert blamed(profile) == ([line] if shift else [])
    whole = train(script_of(layout, change, MEASURES, count=1), None)
    error = json.loads((whole.folder / "error.json").read_text())
    assert profile["error"] == pytest.approx(error, rel=0.05 if shift else 0.3)
    assert_same_bits(run, train(script_of(layout, change), None))


def test_operations_that_do_not_fit_run_in_parts(train):
    changes = ["import tampering; tampering.profile_in_parts(100)", ""]
    parts, whole = (profiles_of(train(script_of("tensor", it), AT_0))[0] for it in changes)
    assert blamed(parts) == blamed(whole) != []
    assert parts["error"] == pytest.approx(whole["error"], rel=0.02)


def test_a_forward_may_write_in_place_and_be_given_detached_values(train):
    change = """
gate = function("Gate", lambda x: torch.mul(x, 2, out=torch.empty_like(x)).div_(2), same)
activate = lambda x: gate(x) * gate(x.detach()).sigmoid()
"""
    run = train(script_of("tensor", change), AT_0)
    assert [blamed(it) for it in profiles_of(run)] == [[run.line_of("# cancels")]], run.stderr


KERNEL = "lambda x: torch.from_numpy(x.detach().float().numpy().copy()).to(x.dtype)"
OFF = "off the derivative of the forward pass"
# name: the change, and a part of the reason
UNFIT = {
    "straight-through": ("activate = function('Round', torch.round, same)", OFF),
    "reversed": ("activate = function('Flip', torch.clone, torch.neg)", OFF),
    "lossy-backward": (
        "SHIFT, activate = 0, function('Lossy', torch.clone, lambda x: x + 0.1 - 0.1)",
        OFF,
    ),
    "missing-sum": ("SHIFT, copy = 0, same", OFF),
    "kernel": (f"activate = function('Kernel', {KERNEL}, same)", OFF),
    "failing-backward": (
        "replays = torch._C._len_torch_dispatch_stack\n"
        "activate = function('Once', torch.clone, lambda x: 1 / 0 if rank and replays() else x)",
        "its backward could not be replayed",
    ),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_backward_that_cannot_be_derived_gives_no_profile(train, name):
    change, reason = UNFIT[name]
    run = train(script_of("tensor", change), AT_0)
    assert profiles_of(run) == []
    assert reason in run.stderr
    assert_same_bits(run, train(script_of("tensor", change), None))


def test_a_rank_that_does_not_come_neither_hangs_nor_changes_the_job(train):
    absence = "import tampering; rank and tampering.join_no_replay()"
    run = train(script_of("tensor", absence, timeout=16), AT_0)
    assert profiles_of(run) == []
    assert "one did not come" in run.stderr
    assert_same_bits(run, train(script_of("tensor"), None))


def test_an_automatic_profile_does_not_report_one_ranks_part(train):
    run = train(script_of("tensor"), [])
    assert profiles_of(run) == []
    (told,) = ranks_of(run)[0].events("profiling")
    assert told["message"].endswith("as its layers make collectives. Use --profile-at.")


PIPELINE = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

class Stage(Layer):
    def forward(self, x):
        hidden = (self.up(self.norm(x)) + 100 * rank) - 100 * rank  # cancels
        return x + self.down(F.silu(hidden))

stage = PipelineStage(model := Stage().bfloat16(), rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 2, loss_fn=lambda x, target: F.mse_loss(x.float(), target))
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in torch.randn(3, 4, 16):
    schedule.step(target=x) if rank else schedule.step(x.bfloat16())
    opt.step(), opt.zero_grad()
"""


def test_a_pipeline_stage_says_that_it_takes_the_later_stages_gradient_as_exact(train):
    run = train(job(PIPELINE), ["--no-audits", "--profile-at", "1"])
    first, last = profiles_of(run)
    assert (blamed(first), blamed(last)) == ([], [run.line_of("# cancels")])
    told = [any("later stage" in it["what"] for it in each["unseen"]) for each in (first, last)]
    assert told == [True, False]


def test_functional_collectives_are_followed_and_named(train):
    change = """
from torch.distributed._functional_collectives import all_to_all_single_autograd
swap = lambda x: all_to_all_single_autograd(x.contiguous(), None, None, dist.group.WORLD)
"""
    run = train(script_of("experts", change), AT_0)
    (profile,) = profiles_of(run)
    assert blamed(profile) == [run.line_of("# in an expert")]
    assert "c10d_functional_all_to_all_single)" in profile["unseen"][-1]["what"]


def waiting(start, breakpoints):
    wait = "while not os.path.exists('go'): time.sleep(0.02)"
    run = start(script_of("tensor", after=wait), ["--no-audits"])
    wait_for(lambda: len(ranks_of(run)) == 2)
    return run, [Editor.attach(it, breakpoints) for it in ranks_of(run)]


def test_any_rank_can_profile_a_stopped_step(start, train):
    run, editors = waiting(start, [{"on": "layer", "layer": "head"}])
    (run.folder / "go").touch()
    for editor in editors:
        editor.next_event("stopped")
    assert editors[1].ask("profileStop") == {"step": 0}
    assert blamed(editors[1].next_event("profile")) == [run.line_of("# cancels")]
    for editor in editors:
        editor.ask("leave")
    assert_same_bits(run.finish(), train(script_of("tensor"), None))


def test_an_editor_can_ask_one_rank_of_a_running_job(start):
    run, editors = waiting(start, False)
    editors[1].ask("profile")
    (run.folder / "go").touch()
    assert run.finish().exit_code == 0, run.stderr
    (profile,) = profiles_of(run)
    assert (profile["step"], blamed(profile)) == (3, [run.line_of("# cancels")])
