"""Finds bad gradients that the script or its hooks replace, and skips that a hook causes."""

import pytest
from test_skip_kinds import EACH, steps_of

from origins import BAD_STEP, SQRT_AT_ZERO, script
from test_loops import BACKWARD, CLIP, REPORT, origins

IF_BAD = "if not all(p.grad.isfinite().all() for p in model.parameters()):\n    " + EACH
OVERWRITES = {
    "nan_to_num_": EACH + "p.grad.nan_to_num_(0, 0, 0)",
    "before a clip": f"{EACH}torch.nan_to_num(p.grad, 0, 0, 0, out=p.grad)\n{CLIP}",
    "through data": EACH + "p.grad.data.nan_to_num_(0, 0, 0)",
    "by assignment": EACH + "p.grad = p.grad.nan_to_num(0, 0, 0)",
    "zero_ if bad": IF_BAD + "p.grad.data.zero_()",
    "zero_ by a norm of its own": "norm = sum(p.grad.norm().item() for p in model.parameters())\n"
    f"if norm != norm:\n    {EACH}p.grad.zero_()",
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_bad_gradients_that_the_script_overwrites_get_their_origin(train, name):
    source = script(SQRT_AT_ZERO, loop=f"{BACKWARD}{OVERWRITES[name]}\nopt.step()") + REPORT
    run = train(source, ["--no-audits"])
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]
    assert "The script overwrote" in run.stderr
    assert steps_of(run) == [(step, False) for step in range(8)]
    assert run.stdout == train(source, None).stdout


HOOK = EACH + "p.register_hook(lambda g: g.nan_to_num(0, 0, 0))"
LATE_HOOK = "def clean(p): p.grad.nan_to_num_(0, 0, 0)\n"
LATE_HOOK += EACH + "p.register_post_accumulate_grad_hook(clean)"
SCALED = """
with torch.autocast("cpu", torch.float16):
    loss = F.cross_entropy(model(x), y)
scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
"""
SCALER = "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**{}, growth_interval={})\n"
IF_NAN = "norm = sum(p.grad.norm().item() for p in model.parameters())\nif norm != norm:\n    "
# Each has its loop, its setup, and the probe's flags.
HIDDEN_WRITES = {
    "a hook": (f"{BACKWARD}opt.step()", HOOK, []),
    "a hook after accumulation": (f"{BACKWARD}opt.step()", LATE_HOOK, []),
    "a hook under a scaler": (SCALED, SCALER.format(8, 100) + HOOK, []),
    "a mask through data": (
        f"{BACKWARD}{EACH}p.grad.data[p.grad != p.grad] = 0\nopt.step()",
        "",
        [],
    ),
    "all zeroed through data": (
        f"{BACKWARD}{IF_NAN}{EACH}p.grad.data.zero_()\nopt.step()",
        "",
        ["--no-audits"],
    ),
}


@pytest.mark.parametrize("name", HIDDEN_WRITES)
def test_bad_gradients_that_are_overwritten_without_a_trace_get_their_origin(train, name):
    loop, setup, flags = HIDDEN_WRITES[name]
    source = script(SQRT_AT_ZERO, loop=loop, setup=setup) + REPORT
    run = train(source, flags)
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]
    assert "The script overwrote" in run.stderr
    assert run.stdout == train(source, None).stdout


def test_the_scripts_hooks_keep_their_order_and_can_be_removed(train):
    setup = "weight = model.stem.weight\nfirst = weight.register_hook(lambda g: g + 1)\n"
    setup += "weight.register_hook(lambda g: g * 2)"
    loop = f"{BACKWARD}opt.step()\nprint(weight.grad.sum().item(), len(weight._backward_hooks))\n"
    source = script(loop=loop + "if step == 4: first.remove()", setup=setup)
    run = train(source)
    assert (run.findings, run.stdout) == ([], train(source, None).stdout)


def test_skips_that_recur_and_that_no_replay_reproduces_have_a_finding(train):
    hook = "model.stem.bias.register_hook(lambda g: g * (torch.inf if step % 3 == 2 else 1))"
    source = script(loop=SCALED, setup=SCALER.format(8, 2) + hook).replace("range(8)", "range(15)")
    (finding,) = train(source).findings
    assert (finding["kind"], finding["step"], finding["count"]) == ("non-finite", 8, 3)
    assert "a gradient hook" in finding["fix"]
    assert "steps 2, 5 and 8" in finding["consequences"][0]


@pytest.mark.parametrize("flags", [[], ["--no-audits"]])
@pytest.mark.parametrize(
    "loop",
    [
        SCALED,
        SCALED.replace("model(x), y)", "model(x), y) + F.cross_entropy(model(x), y)"),
        SCALED.replace("model(x)", "model(x * 30)"),
    ],
)
def test_a_scaler_that_keeps_probing_its_limit_is_quiet(train, loop, flags):
    source = script(loop=loop, setup=SCALER.format(16, 2)).replace("range(8)", "range(50)")
    run = train(source, flags)
    assert sum(skipped for _, skipped in steps_of(run)) > 8
    assert run.findings == []


STORED = "model.extra = nn.Linear(8, 3); opt = torch.optim.AdamW(model.parameters())\n"
STORED += "model.stem.register_forward_hook(lambda _, x, h: setattr(model, 'aux', model.extra(h)))"
BEFORE = "mix = nn.Parameter(torch.eye(4) / 100); opt.add_param_group({'params': [mix]})"


@pytest.mark.parametrize(
    ("loss", "setup"),
    [
        ("F.cross_entropy(model(x), y) / 100 + F.cross_entropy(model.aux, y)", STORED),
        ("F.cross_entropy(model(x * 100 @ mix), y)", BEFORE),
    ],
    ids=["a stored auxiliary output", "a product before the model"],
)
def test_a_routine_overflow_that_no_replay_reaches_is_quiet(train, loss, setup):
    loop = SCALED.replace("F.cross_entropy(model(x), y)", loss)
    source = script(loop=loop, setup=SCALER.format(16, 2) + setup).replace("range(8)", "range(50)")
    run = train(source)
    assert sum(skipped for _, skipped in steps_of(run)) > 8
    assert run.findings == []
