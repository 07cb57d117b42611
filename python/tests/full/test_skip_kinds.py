"""Tells the script's skips from passes that only look like one."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script
from test_loops import BACKWARD, CLIP, REPORT, origins

CRITIC = "critic = nn.Linear(3, 1); other = torch.optim.Adam(critic.parameters())"
MASTERS = """
    masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
    opt = torch.optim.AdamW(masters)
"""
EACH = "for p in model.parameters(): "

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
