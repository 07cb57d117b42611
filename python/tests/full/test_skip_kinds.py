"""Tells the script's skips from passes that only look like one, and gives each clip its update."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script
from test_loops import BACKWARD, CLIP, OPTIMIZER, REPORT, origins

CRITIC = "critic = nn.Linear(3, 1); other = torch.optim.Adam(critic.parameters())"
MASTERS = """
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    opt = torch.optim.AdamW(masters)
"""
BY_HAND = "for p in model.parameters(): p.data -= 0.1 * p.grad"

# Each has its fault, its loop, its setup, and whether each update of the bad step is skipped.
SKIPS = {
    "by the output": (
        LOG_OF_ZERO,
        """
        out = model(x)
        if torch.isnan(out).any(): continue
        F.cross_entropy(out, y).backward(); opt.step()
        """,
        "",
        [True],
    ),
    "by a step without gradients": (
        SQRT_AT_ZERO,
        f"{BACKWARD}if not {CLIP}.isfinite():\n"
        "    for p in model.parameters(): p.grad = None\nopt.step()",
        "",
        [True],
    ),
    "with gradients zeroed by hand": (
        LOG_OF_ZERO,
        f"{BACKWARD}if loss.isfinite(): real.step()\nfor p in model.parameters(): p.grad.zero_()",
        "real, opt = opt, nn.Identity()",
        [True],
    ),
    "of master weights": (
        SQRT_AT_ZERO,
        f"{BACKWARD}for m, p in zip(masters, model.parameters()): m.grad = p.grad.clone()\n"
        "model.zero_grad()\nif nn.utils.clip_grad_norm_(masters, 1).isfinite(): opt.step()",
        MASTERS,
        [True],
    ),
    "of master weights, by their gradients": (
        SQRT_AT_ZERO,
        f"{BACKWARD}for m, p in zip(masters, model.parameters()): m.grad = p.grad.clone()\n"
        "model.zero_grad()\nif all(m.grad.isfinite().all() for m in masters): opt.step()",
        MASTERS,
        [True],
    ),
    "by gradients that are then set to None by hand": (
        SQRT_AT_ZERO,
        f"{BACKWARD}if model.stem.weight.grad.isfinite().all(): real.step()\n"
        "for p in model.parameters(): p.grad = None",
        "real, opt = opt, nn.Identity()",
        [True],
    ),
    "of a generator that steps first": (
        SQRT_AT_ZERO,
        f"""
        fake = model(x)
        critic(fake).mean().backward()
        if {CLIP}.isfinite(): opt.step()
        other.zero_grad(); critic(fake.detach()).mean().backward(); other.step()
        """,
        CRITIC,
        [True, False],
    ),
    "of both halves of a GAN": (
        LOG_OF_ZERO,
        """
        fake = model(x)
        loss = critic(fake.detach()).mean() - critic(torch.randn(16, 3)).mean()
        if not loss.isfinite(): continue
        other.zero_grad(); loss.backward(); other.step()
        critic(fake).mean().backward(); opt.step()
        """,
        CRITIC,
        [True, True],
    ),
}


def steps_of(run):
    return [(it["step"], it.get("skipped", False)) for it in run.events("step")]


@pytest.mark.parametrize("name", SKIPS)
def test_a_skip_keeps_its_number_and_has_its_origin(train, name):
    fault, loop, setup, skips = SKIPS[name]
    source = script(fault, loop=loop, setup=setup)
    if "continue" in loop:  # Before a backward pass, the value of `step` has not been kept.
        source = script(fault.replace("when_bad(0, 1)", "1"), loop=loop, setup=setup)
        source = source.replace("self.stem(x)", "self.stem(x) * x[:, :1]")
        source = source.replace("randn(16, 4)", "randn(16, 4) * when_bad(0, 1)")
    run = train(source, ["--no-audits"])
    assert [(step, line) for step, _, line in origins(run)] == [(BAD_STEP, run.line_of("# origin"))]
    assert steps_of(run) == [(step, it and step == BAD_STEP) for step in range(8) for it in skips]


def test_a_late_replay_leaves_the_scripts_globals_as_they_were(train):
    _, loop, setup, _ = SKIPS["of master weights"]
    loop += "\ncount += 1; print(step, count)"
    source = script(SQRT_AT_ZERO, loop=loop, setup=setup + "    count = 0") + REPORT
    assert train(source, ["--no-audits"]).stdout == train(source, None).stdout


UNREPRODUCED = {
    "master weights": (SQRT_AT_ZERO, *SKIPS["of master weights"][1:3]),
    "by the norm": (SQRT_AT_ZERO, f"{BACKWARD}if {CLIP}.isfinite(): opt.step()", ""),
    "a micro-batch": (
        LOG_OF_ZERO,
        "for part in (step, 0):\n    settings['step'] = part; loss = model(x).sum()\n"
        "    if loss.isfinite(): loss.backward()\nopt.step()",
        "",
    ),
}


@pytest.mark.parametrize("name", UNREPRODUCED)
def test_a_skip_that_no_replay_reproduces_has_a_finding(train, name):
    fault, loop, setup = UNREPRODUCED[name]
    source = "settings = {}" + script(fault, loop=loop, setup=setup)
    source = source.replace("if step ==", "if settings['step'] ==")
    source = source.replace("for step in range(8):", "for settings['step'] in range(8):")
    source = source.replace("(step, 0)", "(settings['step'], 0)")
    run = train(source, ["--no-audits"])
    assert [(it["step"], it["kind"]) for it in run.findings] == [(BAD_STEP, "non-finite")]
    assert "changed since" in run.findings[0]["fix"]


EACH = "for p in model.parameters(): "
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


LOOK_ALIKES = {
    "a hinge loss that is met": "(model(x).sum() - 1e3).relu().add(1).backward(); opt.step()",
    "gradients that are scaled now and then": f"""
        {BACKWARD}
        if step > 3:
            {EACH}p.grad /= 2
        opt.step()
    """,
    "an overflow under a hand-written scale, which is zeroed": f"""
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        (loss * when_bad(2.0**30, 1)).backward()
        {EACH}p.grad.nan_to_num_(0, 0, 0).div_(when_bad(2.0**30, 1))
        opt.step()
    """,
    "a norm taken for the log": f"""
        loss = F.cross_entropy(model(x), y)
        if step % 3 == 2:
            loss.backward(retain_graph=True); {CLIP}; opt.zero_grad()
        loss.backward(); opt.step()
    """,
    "micro-batches left over at the end of an epoch": f"""
        for part in range(4 if step == 3 else 3):
            F.cross_entropy(model(x), y).backward(); {CLIP}
            if part == 2: opt.step(); opt.zero_grad()
    """,
    "an empty validation batch without no_grad": """
        F.cross_entropy(model(x), y).backward(); opt.step()
        model.eval()
        for _ in range(2): F.cross_entropy(model(x), y * 0 - 100).item()
        model.train()
    """,
    "a Fisher matrix before training": """
        for _ in range(120 * (step == 0)):
            F.cross_entropy(model(x), y).backward(); model.zero_grad()
        F.cross_entropy(model(x), y).backward(); opt.step()
    """,
    "first-order MAML": """
        for _ in range(5):
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for p in model.parameters(): p -= 0.1 * p.grad
            model.zero_grad()
        F.cross_entropy(model(x), y).backward(); opt.step()
    """,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_healthy_loop_keeps_its_numbers_and_is_quiet(train, name):
    run = train(script(loop=LOOK_ALIKES[name]), ["--no-audits"])
    assert steps_of(run) == [(step, False) for step in range(8)]
    assert (run.findings, run.events("gap")) == ([], [])


def test_leaving_the_loop_at_a_bad_norm_gets_the_origin(train):
    loop = f"{BACKWARD}if not {CLIP}.isfinite(): break\nopt.step()"
    run = train(script(SQRT_AT_ZERO, loop=loop), ["--no-audits"])
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]


def test_an_update_by_hand_beside_an_optimizer_that_never_steps(train):
    run = train(script(SQRT_AT_ZERO, loop=BACKWARD + BY_HAND), ["--no-audits"])
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]
    assert steps_of(run) == [(step, False) for step in range(4, 8)]
    assert "does not step its optimizer" in run.stderr


def test_two_models_that_are_updated_by_hand_share_a_step(train):
    loop = f"""
        fake = model(x)
        critic.zero_grad(); critic(fake.detach()).mean().backward()
        for p in critic.parameters(): p.data -= 0.1 * p.grad
        critic(fake).mean().backward()
        {BY_HAND}
    """
    source = script(loop=loop, setup="opt, critic = model, nn.Linear(3, 1)").replace(OPTIMIZER, "")
    run = train(source, ["--no-audits"])
    assert steps_of(run) == [(step, False) for step in range(8) for _ in range(2)]


RETURNED = """
    loss = F.cross_entropy(model(x), y); print(loss.item())
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    print(nn.utils.get_total_norm(gradients).item())
    for p, gradient in zip(model.parameters(), gradients): p.data -= 0.1 * gradient
"""


@pytest.mark.parametrize("fault", [LOG_OF_ZERO, SQRT_AT_ZERO, "return self.fc(x)"])
def test_a_loop_with_autograd_grad_and_no_optimizer_is_watched(train, fault):
    source = script(fault, loop=RETURNED, setup="opt = model").replace(OPTIMIZER, "")
    run = train(source)
    expected = [(BAD_STEP, run.line_of("# origin"))] if "origin" in fault else []
    assert [(step, line) for step, _, line in origins(run)] == expected
    assert (steps_of(run), run.events("gap")) == ([(step, False) for step in range(8)], [])
    figures = [it[key] for it in run.events("step") for key in ("loss", "unclippedGradNorm")]
    printed = list(map(float, run.stdout.split()))
    assert figures[:10] == pytest.approx(printed[:10], rel=1e-4)
    assert run.stdout == train(source, None).stdout


def test_gradients_that_are_only_looked_at_add_no_loss(train):
    loop = f"""
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
        {BACKWARD}
        print(loss.item())
        {BY_HAND}
    """
    run = train(script(loop=loop, setup="opt = model").replace(OPTIMIZER, ""), ["--no-audits"])
    losses = [it["loss"] for it in run.events("step")]
    assert losses == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)


def test_weights_that_an_unseen_update_spoiled_are_not_blamed(train):
    loop = """
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        with torch._C.DisableTorchFunction():
            for p, gradient in zip(model.parameters(), gradients): p.data -= 0.1 * gradient
    """
    source = script(LOG_OF_ZERO, loop=loop, setup="opt = model").replace(OPTIMIZER, "")
    run = train(source, ["--no-audits"])
    assert (run.findings, [gap["part"] for gap in run.events("gap")]) == ([], ["steps"])


# Each prints the norm before clipping, for each update.
CLIPPINGS = {
    "after each micro-batch": (
        f"for part in range(3): {BACKWARD.strip()}; norm = {CLIP}\nprint(norm.item()); opt.step()",
        "",
    ),
    "each of many weights alone": (
        """
        F.cross_entropy(more(model(x)), y).backward()
        print(torch.stack([clip(p, 0.001) for p in weights]).norm().item()); opt.step()
        """,
        """
        more = nn.Sequential(*[nn.LayerNorm(3) for _ in range(40)])
        opt = torch.optim.SGD(weights := [*model.parameters(), *more.parameters()])
        """,
    ),
    "one part of the model": (
        f"{BACKWARD}print(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())\n"
        "clip(model.stem.parameters(), 0.01); opt.step()",
        "",
    ),
    "for two optimizers, and then both step": (
        f"{BACKWARD}for part in parts: print(clip(part.parameters(), 0.01).item())\n"
        "opt.step(); other.step(); other.zero_grad()",
        """
        parts = model.stem, model.head
        opt, other = (torch.optim.SGD(part.parameters()) for part in parts)
        """,
    ),
}


@pytest.mark.parametrize("name", CLIPPINGS)
def test_the_norm_before_clipping_is_that_of_the_update(train, name):
    loop, setup = CLIPPINGS[name]
    source = "clip = lambda *args: nn.utils.clip_grad_norm_(*args)" + script(loop=loop, setup=setup)
    run = train(source, ["--no-audits"])
    norms = [it["unclippedGradNorm"] for it in run.events("step")]
    assert norms == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)
