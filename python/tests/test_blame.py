"""The right origin or an honest "not found", where part of the step cannot be seen or kept."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script

KERNEL = """
    import numpy
    numpy.seterr(all="ignore")

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            numpy.square(x.detach().numpy(), out=y.numpy())  # origin
            return y

        backward = staticmethod(lambda ctx, gradient: gradient)
    model.to(device="cpu")
"""
# Reading a generator cannot be undone, so a replay of this layer ends there.
UNREPEATABLE = "next(ticks)\n"
TICKS = "ticks = (i for i in range(99))\nscaler = torch.amp.GradScaler('cpu', init_scale=4.0)"
SCALED = """
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.step(opt)
    scaler.update()
"""

# name: (script, kind, phase, module)
ORIGINS = {
    "behind a hidden state that the model also returns": (
        script(
            f"kept.append(x)\n{SQRT_AT_ZERO}",
            setup="kept = []",
            loop="kept.clear(); F.cross_entropy(model(x)[0], y).backward(); opt.step()",
        ).replace("self.head(self.middle(x))", "self.head(self.middle(x)), x"),
        "singular-gradient",
        "backward",
        "middle",
    ),
    "a kernel that torch cannot see": (
        script("return Square.apply(x * when_bad(1e30, 1))", setup=KERNEL),
        "opaque-kernel",
        "forward",
        "middle",
    ),
    "under logits whose gradient is too large to keep": (
        script(
            "return self.fc(x.half().float())  # origin",
            setup="model.head = nn.Linear(8, 1 << 18)",
            loop="(F.cross_entropy(model(x), y) * when_bad(1e9, 1)).backward(); opt.step()",
        ),
        "overflow",
        "backward",
        "middle",
    ),
    "under a compiled loss": (
        script(
            LOG_OF_ZERO,
            setup="objective = torch.compile(nn.CrossEntropyLoss(), backend='aot_eager')",
            loop="(objective(model(x), y) / 2).backward(); opt.step()",
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a frozen model whose output is the batch": (
        script(
            "return self.fc(x) * (1.0 if self.training else when_bad(1e39, 1.0))  # origin",
            setup="encoder = Model().eval().requires_grad_(False)",
            loop="""
            with torch.no_grad():
                latents = F.pad(encoder(x), (0, 1))
            F.cross_entropy(model(0.5 * latents + x), y).backward()
            opt.step()
            """,
        ),
        "overflow",
        "forward",
        "middle",
    ),
    "the code between a frozen model and the trained one": (
        script(
            setup="encoder = nn.Linear(4, 4, bias=False).requires_grad_(False)",
            loop="""
            with torch.no_grad():
                latents = encoder(x * when_bad(0, 1))
                latents = latents / latents.norm(dim=-1, keepdim=True)  # origin
            F.cross_entropy(model(latents), y).backward()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        None,
    ),
    "a layer that stores its bad output, and reads it on its next call": (
        script(
            """
            x = x + getattr(self, "memory", 0)
            x = x / when_bad(0, 1)  # origin
            self.memory = x.detach().mean(0)
            return self.fc(x)
            """
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a layer whose next call would fail on another line": (
        script(
            """
            x = x / (5.5 - self.calls if self.calls != 6 else 0)
            self.calls += 1
            return self.fc((x.abs() * when_bad(0, 1)).log())  # origin
            """,
            setup="model.middle.calls = 0",
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a layer that the script puts into evaluation mode before the update": (
        script(
            "return self.fc(x / when_bad(not self.training, 1))  # origin",
            loop="""
            model.middle.train()
            F.cross_entropy(model(x), y).backward()
            model.middle.eval()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a batch whose NaN the script survives": (
        script(
            loop="""
            F.cross_entropy(model(x * when_bad(torch.nan, 1)), y).backward()
            [p.grad.nan_to_num_() for p in model.parameters()]
            opt.step()
        """
        ).replace("self.stem(x)", "self.stem(x)  # origin"),
        "non-finite-input",
        "forward",
        "stem",
    ),
    "code that cannot run twice, once the weights are at stake": (
        script(UNREPEATABLE + LOG_OF_ZERO, setup=TICKS),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "code that cannot run twice, when it fails again": (
        script(UNREPEATABLE + LOG_OF_ZERO, setup=TICKS, loop=SCALED).replace("== 5", "in (5, 7)"),
        "invalid-operation",
        "forward",
        "middle",
    ),
}


@pytest.mark.parametrize("flags", [[], ["--no-audits"]], ids=["live", "replayed"])
@pytest.mark.parametrize("name", ORIGINS)
def test_origin(train, name, flags):
    source, kind, phase, module = ORIGINS[name]
    run = train(source, flags)
    (found,) = run.findings
    assert (found["kind"], found["phase"], found.get("module")) == (kind, phase, module)
    assert (found["step"], found["line"]) == (BAD_STEP, run.line_of("# origin"))


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (
            "torch.compile(lambda z: (z * when_bad(1e4, 1)).exp().mean(), backend='aot_eager')",
            "exp ",
        ),
        (
            "lambda z: F.ctc_loss(z.log_softmax(1), torch.ones(n := when_bad(9, 2)), (16,), (n,))",
            "zero_infinity",
        ),
    ],
    ids=["a compiled exp", "a target that is too long"],
)
def test_the_fix_fits_the_operation(train, loss, advice):
    loop = "objective(model(x)).backward(); opt.step()"
    assert advice in train(script(setup=f"objective = {loss}", loop=loop)).findings[0]["fix"]


def test_a_weight_that_an_earlier_pass_spoiled_is_not_blamed(train):
    sam = """
        F.cross_entropy(model(x), y).backward()
        [p.data.add_(1e-3 * p.grad) for p in model.parameters()]
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
    """
    found = train(script(LOG_OF_ZERO, loop=sam), ["--no-audits"]).findings[0]
    assert (found["kind"], found["step"]) == ("non-finite", BAD_STEP)
    assert "An earlier pass of this step failed" in found["message"]


def test_code_that_cannot_run_twice_is_not_said_to_have_run(train):
    source = script(UNREPEATABLE + LOG_OF_ZERO, setup=TICKS, loop=SCALED)
    (found,) = train(source, ["--no-audits"]).findings
    assert found["kind"] == "non-finite"
    assert "could not be replayed, because its code uses a generator" in found["message"]


def test_a_replay_that_raises_shows_no_exception(train):
    middle = "assert is_open\nreturn self.fc(x) / when_bad(0.0, 1.0)"
    loop = "is_open = True; loss = model(x).sum(); is_open = False; loss.backward(); opt.step()"
    (found,) = train(script(middle, loop=loop), ["--no-audits"]).findings[:1]
    assert "could not be replayed" in found["message"]
    assert "Error" not in found["message"]


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("(z.exp() - z - 1).mean()", "Clamp the argument"),
        ("(z.exp() / 2).mean()", "Clamp the argument"),
        ("(1 + z.exp()).log().mean()", "softplus"),
        ("z.exp().sum(-1).log().mean()", "logsumexp"),
        ("((e := z.exp()) / e.sum(-1, keepdim=True)).square().mean()", "softmax"),
    ],
)
def test_the_fix_for_an_exponential_fits_the_formula(train, formula, advice):
    loop = f"z = model(x) + when_bad(200, 0); {formula}.backward(); opt.step()"
    (found,) = train(script(loop=loop), ["--no-audits"]).findings
    assert advice in found["fix"]


@pytest.mark.parametrize("flags", [[], ["--no-audits"]], ids=["live", "replayed"])
def test_a_scaled_gradient_penalty_is_healthy(train, flags):
    loop = """
        with torch.autocast("cpu", dtype=torch.float16):
            score = model(x.requires_grad_()).float()
        (slope,) = torch.autograd.grad(scaler.scale(score.sum()), x, create_graph=True)
        penalty = ((slope / scaler.get_scale()).norm(dim=1) - 1).square().mean()
        scaler.scale(score.mean() + penalty).backward()
        scaler.step(opt)
        scaler.update()
    """
    run = train(script(loop=loop, setup="scaler = torch.amp.GradScaler('cpu')"), flags)
    assert run.first_bad_loss == 0
    assert run.findings == []
