"""A compiler is blamed where compiled code fails and the same code, uncompiled, does not."""

from pathlib import Path

import pytest

from compiling import SETUP, compiled_script, places
from origins import BAD_STEP
from ranks import findings_of, workers

# Each backend has a formula that overflows once the batch is scaled up.
SOFTMAX = """
def naive(x, axis, _):
    return x.exp() / x.exp().sum(axis, keepdim=True)
OPTIONS = replacing(aten._softmax.default, naive)
"""
SOFTPLUS_GRADIENT = """
def naive(gradient, x, *_):
    return gradient * x.exp() / (1 + x.exp())
OPTIONS = replacing(aten.softplus_backward.default, naive, backward=True)
"""
FAULTS = {
    "forward": (
        SOFTMAX,
        "x = (x * gain).tanh() * gain\nx = x.softmax(-1)  # origin\nreturn self.fc(x)",
    ),
    "backward": (SOFTPLUS_GRADIENT, "x = F.softplus(x * gain)  # origin\nreturn self.fc(x)"),
}


@pytest.mark.parametrize(
    ("way", "phase"),
    [
        ("the model", "forward"),
        ("the model in place", "backward"),
        ("a block in place", "forward"),
        ("a block", "backward"),
        ("the whole step", "backward"),
    ],
)
def test_the_smallest_module_and_the_line_are_named(train, way, phase):
    setup, middle = FAULTS[phase]
    source = compiled_script(way, middle, gain="when_bad(1e3, 1)", setup=setup)
    run = train(source)
    assert places(run) == [
        ("compiler-mismatch", BAD_STEP, phase, "middle", run.line_of("# origin"))
    ]
    compiled, uncompiled = run.findings[0]["evidence"]
    assert compiled["nan"] > 0 == uncompiled["nan"]
    assert run.stdout.split("\n")[0] == train(source, None).stdout.split("\n")[0]


def test_it_is_found_beside_dropout_and_in_one_of_torchs_layers(train):
    setup = SOFTMAX + "model.middle.fc = nn.Sequential(nn.Dropout(0.2), nn.Softmax(-1))"
    middle = "return self.fc(x * gain)  # origin"
    run = train(compiled_script("the model", middle, gain="when_bad(1e3, 1)", setup=setup))
    line = run.line_of("# origin")
    assert places(run) == [("compiler-mismatch", BAD_STEP, "forward", "middle.fc.1", line)]


def test_a_model_that_is_too_long_to_compile_at_once_is_tried_in_parts(train):
    setup, middle = FAULTS["forward"]
    setup += "import tampering; tampering.compile_at_most(lines=3)"
    run = train(compiled_script("the model", middle, gain="when_bad(1e3, 1)", setup=setup))
    line = run.line_of("# origin")
    assert places(run) == [("compiler-mismatch", BAD_STEP, "forward", "middle", line)]


# A backend with a generator of its own, whose draw on the bad step happens to hold a zero.
OTHER_DRAWS = """
def draw(x, **_):
    return (0.5 + torch.rand(x.shape, generator=torch.Generator()) / 2) * (step != 5)
OPTIONS = replacing(aten.rand_like.default, draw)
"""
TWINS = {
    "other random numbers": (OTHER_DRAWS, "return self.fc(x * torch.rand_like(x).log())", "random"),
    "a variable that has changed since": (
        "model.register_full_backward_pre_hook(lambda *_: gain.data.fill_(1) is None or None)",
        "return self.fc(x + gain.log())",
        "",
    ),
    "a gradient hook": (
        "model.middle.fc.weight.register_hook(lambda it: it / gain)",
        "return self.fc(x)",
        "gradient hook",
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_the_compiler_is_not_blamed_for(train, name):
    setup, middle, suspect = TWINS[name]
    (found,) = train(compiled_script("a block in place", middle, setup=setup)).findings
    assert (found["kind"], found["step"]) == ("non-finite", BAD_STEP)
    assert suspect in found["fix"]


def test_inductors_gradient_of_amax(train):
    """pytorch/pytorch#186799: a rounding to bfloat16 is left out, and backward finds no maximum."""
    run = train(Path(__file__).parent / "trainers" / "train_amax.py")
    assert places(run) == [("compiler-mismatch", 0, "backward", "", run.line_of("h.amax(1)"))]


IN_A_JOB = """
model.forward = torch.compile(lambda x, gain: (model.head(x) * gain).softmax(-1), **OPTIONS)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
fit(DDP(model, find_unused_parameters=True), opt, range(4), gain=lambda step: gains[step == 3])
"""


@pytest.mark.parametrize(("timeout", "kind"), [(120, "compiler-mismatch"), (60, "non-finite")])
def test_nothing_is_compiled_while_other_ranks_could_time_out(train, timeout, kind):
    gains = "gains = torch.tensor(1.0), torch.tensor(1e4 if rank else 1.0)"
    run = train(workers(f"{SETUP}{SOFTMAX}{gains}{IN_A_JOB}", timeout=timeout))
    own = [(it["kind"], it["rank"], it["step"]) for it in findings_of(run) if "fromRank" not in it]
    assert own == [(kind, 1, 3)]
