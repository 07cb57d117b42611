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


FUNCTION = """
class Cleaning(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return {}

def without_nans(it):
    return torch.where(it != it, 0, it)

def hooked(x, hook=torch.nan_to_num):
    x.register_hook(hook)
    return x
"""
CLEANING = FUNCTION.format("without_nans(gradient)")
MODULE_HOOK = "model.{}.register_full_backward_{}hook(lambda _, g, *__: (g[0].nan_to_num(),))"
IN_PLACE = "lambda g: g.clone().masked_fill_(~g.isfinite(), 0)"
ROOT = "loss = ({}.abs() * when_bad(0, 1)).sqrt().sum()  # origin\nloss.backward(); opt.step()"
CLEANERS = {
    "a tensor's hook": {"call": "self.middle(hooked(x))"},
    "a hook that tests": {"call": f"self.middle(hooked(x, {IN_PLACE}))"},
    "a hook that clips": {
        "middle": "return self.fc((x - x.detach() + when_bad(0, 9)).sqrt())  # origin",
        "call": "self.middle(hooked(x, lambda g: g.clamp(-9, 9)))",
    },
    "a module's hook": {"setup": MODULE_HOOK.format("middle", "")},
    "a module's pre-hook": {"setup": MODULE_HOOK.format("stem", "pre_")},
    "a custom function": {"call": "self.middle(Cleaning.apply(x))"},
    "in a checkpoint": {"call": "checkpoint(self.middle, hooked(x), use_reentrant=False)"},
    "under a scaler": {
        "call": "self.middle(hooked(x))",
        "loop": SCALED,
        "setup": SCALER.format(8, 100),
    },
    "on the output": {"middle": "return x", "loop": ROOT.format("hooked(model(x))")},
    "in the loss": {"middle": "return x", "loop": ROOT.format("Cleaning.apply(model(x) + 1)")},
}
# The first steps are traced as they run. Later ones need a replay.
UNTRACED = "import ulpscope.replay.live_tracing as it; it._MAX_OPERATIONS = 0\n"


@pytest.mark.parametrize("tracing", ["", UNTRACED], ids=["traced", "replayed"])
@pytest.mark.parametrize("name", CLEANERS)
def test_an_activations_gradient_that_is_cleaned_gets_its_origin(train, name, tracing):
    source = tracing + CLEANING + script(**{"middle": SQRT_AT_ZERO, **CLEANERS[name]}) + REPORT
    run = train(source)
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]
    assert "replaced those gradients" in run.stderr
    assert run.stdout == train(source, None).stdout


MASKING = """
class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.is_off = x <= 0
        return x.clamp(min=0)

    backward = staticmethod(lambda ctx, gradient: gradient.masked_fill(ctx.is_off, 0))

class Limiter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x.clamp(0, 1)

    backward = staticmethod(lambda ctx, it: torch.where(ctx.x.clamp(0, 1) == ctx.x, it, 0))
"""
HARMLESS = {
    "a custom ReLU": "Rectifier.apply(x).sqrt()",
    "a custom clamp": "Limiter.apply(x).sqrt()",
    "a hook that clips what a ReLU masks": "hooked(x.relu() * 2, lambda g: g.clamp(-9, 9)).sqrt()",
    "a hook that cleans what a clamp masks": "hooked(x.clamp(min=0)).pow(0.5)",
    "a hook that masks": "hooked(x.relu(), lambda g: g.masked_fill(x <= 0, 0)).sqrt()",
    "a hook that only looks": "hooked(x.relu(), lambda g: print(g.isinf().any())).sqrt()",
    "a NaN that is masked before the hook": "hooked(x).relu().sqrt()",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_gradient_that_is_masked_by_position_is_quiet(train, name):
    assert train(CLEANING + MASKING + script(f"return {HARMLESS[name]}")).findings == []


def test_a_routine_overflow_that_a_hook_cleans_is_quiet(train):
    call = "hooked(self.middle(x), lambda g: g.nan_to_num(0, 0, 0))"
    run = train(CLEANING + script(call=call, loop=SCALED, setup=SCALER.format(24, 2)))
    assert run.findings == []


def test_the_scripts_hooks_keep_their_order_and_can_be_removed(train):
    setup = "weight = model.stem.weight\nfirst = weight.register_hook(lambda g: g + 1)\n"
    setup += "weight.register_hook(lambda g: g * 2)"
    loop = f"{BACKWARD}opt.step()\nprint(weight.grad.sum().item(), len(weight._backward_hooks))\n"
    source = script(loop=loop + "if step == 4: first.remove()", setup=setup)
    run = train(source)
    assert (run.findings, run.stdout) == ([], train(source, None).stdout)


LEARNED = "t = nn.Parameter(torch.zeros(2)); centres = nn.Parameter(torch.eye(3))\n"
LEARNED += "opt.add_param_group({'params': [t, centres]})\n"
# Each has what comes before the model's call, and the loss.
LOSSES = {
    "plain": ("", "F.cross_entropy(model(x), y)"),
    "a temperature": ("", "F.cross_entropy(model(x) * t.sum().exp(), y)"),
    "one made before the call": ("scale = t[0].exp()", "F.cross_entropy(model(x) * scale, y)"),
    "task weights": ("", "F.cross_entropy(model(x), y) * (-t[0]).exp() + t[0]"),
    "class centres": ("", "F.cross_entropy(model(x) @ centres, y)"),
    "a penalty": ("", "F.cross_entropy(model(x), y) + model.head.weight.square().mean()"),
}


def scaled_loop(name):
    before, loss = LOSSES[name]
    return before + SCALED.replace("F.cross_entropy(model(x), y)", loss)


@pytest.mark.parametrize("name", LOSSES)
def test_skips_that_recur_and_that_no_replay_reproduces_have_a_finding(train, name):
    hook = "model.stem.bias.register_hook(lambda g: g * (torch.inf if step % 3 == 2 else 1))"
    source = script(loop=scaled_loop(name), setup=SCALER.format(8, 2) + LEARNED + hook)
    (finding,) = train(source.replace("range(8)", "range(15)")).findings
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
        *map(scaled_loop, list(LOSSES)[1:]),
    ],
)
def test_a_scaler_that_keeps_probing_its_limit_is_quiet(train, loop, flags):
    source = script(loop=loop, setup=SCALER.format(16, 2) + LEARNED)
    run = train(source.replace("range(8)", "range(50)"), flags)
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
        ("F.cross_entropy(F.linear(model(x) @ torch.ones(3, 8), model.head.weight), y)", ""),
    ],
    ids=["a stored auxiliary output", "a product before the model", "a tied weight"],
)
def test_a_routine_overflow_that_no_replay_reaches_is_quiet(train, loss, setup):
    loop = SCALED.replace("F.cross_entropy(model(x), y)", loss)
    source = script(loop=loop, setup=SCALER.format(16, 2) + setup).replace("range(8)", "range(50)")
    run = train(source)
    assert sum(skipped for _, skipped in steps_of(run)) > 8
    assert run.findings == []
