"""The origin of a NaN or Inf is the value that did the harm, on the line marked `# origin`."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script

# name: (script, kind, phase, module)
ORIGINS = {
    "log of zero": (script(LOG_OF_ZERO), "invalid-operation", "forward", "middle"),
    "after a NaN that is discarded": (
        script("""
            with torch.no_grad():
                shift = torch.where(x > 0, x.log(), 0.0)
            return self.fc(x + shift) / when_bad(0.0, 1.0)  # origin
        """),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "beside a mask": (
        script("""
            mask = torch.full((16, 8), float("-inf")).triu(1)
            scores = (x * when_bad(1e3, 1)).exp()  # origin
            return (scores + mask).softmax(-1)
        """),
        "overflow",
        "forward",
        "middle",
    ),
    "in place, through a view": (
        script("""
            x = x.clone()
            x[:, :2].div_(when_bad(0.0, 1.0))  # origin
            return self.fc(x.t().t())
        """),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "the second call of a module": (
        script(
            "return self.fc(x) / (1.0 if len(x) == 16 else when_bad(0.0, 1.0))  # origin",
            call="self.middle(x) + self.middle(x[:1])",
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a random draw": (
        script(
            """
            draw = float(torch.rand(()))
            return self.fc(x) / (when_bad(draws.setdefault(step, draw), -1) - draw)  # origin
            """,
            setup="draws = {}",
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a buffer that the call itself moves": (
        script(
            """
            out = x / self.scale.clone()  # origin
            self.scale.fill_(0.0 if step == 4 else 1.0)
            return out
            """,
            setup="model.middle.register_buffer('scale', torch.ones(()))",
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "backward": (script(SQRT_AT_ZERO), "singular-gradient", "backward", "middle"),
    "backward under checkpointing": (
        script(SQRT_AT_ZERO, call="checkpoint(self.middle, x, use_reentrant=False)"),
        "singular-gradient",
        "backward",
        "middle",
    ),
    "backward under reentrant checkpointing": (
        script(SQRT_AT_ZERO, call="checkpoint(self.middle, x, use_reentrant=True)"),
        "singular-gradient",
        "backward",
        "middle",
    ),
    "a custom backward": (
        script(
            "return Reverse.apply(self.fc(x))",
            setup="""
            class Reverse(torch.autograd.Function):
                forward = staticmethod(lambda ctx, x: x * 1)

                @staticmethod
                def backward(ctx, gradient):
                    return gradient / when_bad(0.0, -1.0)  # origin
            """,
        ),
        "singular-gradient",
        "backward",
        "middle",
    ),
    "the loss code": (
        script(
            loop="""
            p = model(x).softmax(-1) * when_bad(0, 1)
            loss = -p.log().mean()  # origin
            loss.backward()
            opt.step()
        """
        ),
        "invalid-operation",
        "forward",
        None,
    ),
    "backward of the loss code": (
        script(
            loop="""
            squares = (model(x) * when_bad(0, 1)).pow(2).mean()
            loss = squares.sqrt()  # origin
            (2 * loss).backward()
            opt.step()
        """
        ),
        "singular-gradient",
        "backward",
        None,
    ),
    "every label ignored": (
        script(
            loop="""
            loss = nn.CrossEntropyLoss()(model(x), when_bad(y * 0 - 100, y))  # origin
            loss.backward()
            opt.step()
        """
        ),
        "empty-reduction",
        "forward",
        None,
    ),
    "a label on a masked class": (
        script(
            loop="""
            masked = torch.tensor([when_bad(True, False), False, False])
            logits = model(x).masked_fill(masked, -torch.inf)
            F.cross_entropy(logits, y).backward()  # origin
            opt.step()
        """
        ),
        "mask-arithmetic",
        "forward",
        None,
    ),
    "a NaN in the batch": (
        script(
            loop="""
            x[3, 1] = when_bad(torch.nan, 0.0)
            F.cross_entropy(model(x), y).backward()
            opt.step()
        """
        ).replace("self.stem(x)", "self.stem(x)  # origin"),
        "non-finite-input",
        "forward",
        "stem",
    ),
    "the first of three micro-batches": (
        script(
            "return self.fc(x) / (when_bad(0.0, 1.0) if len(x) == 2 else 1.0)  # origin",
            loop="""
            for part in (2, 5, 9):
                (F.cross_entropy(model(x[:part]), y[:part]) / 3).backward()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "parts of a model called by the script": (
        script(
            LOG_OF_ZERO,
            loop="""
            hidden = model.middle(model.stem(x)) * 2
            F.cross_entropy(model.head(hidden), y).backward()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "backward between two parts": (
        script(
            loop="""
            hidden = (model.stem(x).abs() * when_bad(0, 1)).sqrt()  # origin
            F.cross_entropy(model.head(hidden), y).backward()
            opt.step()
        """
        ),
        "singular-gradient",
        "backward",
        None,
    ),
    "a teacher without gradients": (
        script(
            "return self.fc(x) / (1.0 if self.training else when_bad(0.0, 1.0))  # origin",
            setup="teacher = Model().eval()",
            loop="""
            with torch.no_grad():
                target = teacher(x)
            F.mse_loss(model(x), target).backward()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a closure": (
        script(LOG_OF_ZERO, loop="opt.step(lambda: F.cross_entropy(model(x), y).backward())"),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "a compiled model": (
        script(
            "return self.fc(x) / self.divisor  # origin",
            setup="""
            model.middle.register_buffer("divisor", torch.ones(()))
            compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
            """,
            loop="""
            model.middle.divisor.fill_(when_bad(0.0, 1.0))
            F.cross_entropy(compiled(x), y).backward()
            opt.step()
            """,
        ),
        "invalid-operation",
        "forward",
        "middle",
    ),
    "the optimizer": (
        script(
            loop="""
            F.cross_entropy(model(x), y).backward()
            opt.param_groups[0]["lr"] = when_bad(torch.nan, 1e-3)
            opt.step()  # origin
        """
        ),
        "non-finite-update",
        "optimizer",
        "stem.weight",
    ),
}


@pytest.mark.parametrize("name", ORIGINS)
def test_origin_without_the_help_of_audits(train, name):
    source, kind, phase, module = ORIGINS[name]
    run = train(source, ["--no-audits"])
    (found,) = run.findings
    assert (found["kind"], found["phase"], found.get("module")) == (kind, phase, module)
    assert (found["step"], found["line"]) == (BAD_STEP, run.line_of("# origin"))


def test_a_script_that_stops_at_its_own_nan(train):
    loop = """
        loss = F.cross_entropy(model(x), y)
        assert loss.isfinite()
        loss.backward()
        opt.step()
    """
    run = train(script(LOG_OF_ZERO, loop=loop), exit_code=1)
    (found,) = run.findings
    assert (found["step"], found["line"]) == (BAD_STEP, run.line_of("# origin"))


def test_skips_that_no_scale_cures(train):
    loop = """
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(opt)
        scaler.update()
    """
    setup = "scaler = torch.amp.GradScaler('cpu', init_scale=4.0)"
    run = train(script("return self.fc((x * 0).sqrt())  # origin", loop=loop, setup=setup))
    (found,) = run.findings
    assert (found["kind"], found["line"]) == ("singular-gradient", run.line_of("# origin"))


@pytest.mark.parametrize("glitches", ["5", "5, 6"])
def test_a_fault_that_no_replay_shows_is_placed_only_by_seeing_it_live(train, glitches):
    middle = "return self.fc(x) * glitches.pop(step, 1.0)  # origin"
    setup = f"""
        glitches = dict.fromkeys([{glitches}], torch.nan)
        scaler = torch.amp.GradScaler("cpu")
    """
    loop = """
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(opt)
        scaler.update()
    """
    run = train(script(middle, loop=loop, setup=setup), ["--no-audits"])
    (found,) = run.findings
    assert found["step"] == 5
    if glitches == "5":
        assert (found["kind"], found["module"]) == ("non-finite", "")
        assert "has changed since the call: a variable" in found["fix"]
    else:
        assert (found["module"], found["line"]) == ("middle", run.line_of("# origin"))


def test_weights_that_were_bad_from_the_start(train):
    (found,) = train(script(setup="model.head.bias.data[0] = torch.nan")).findings
    assert (found["kind"], found["module"], found["step"]) == ("non-finite-weight", "head.bias", 0)


def test_a_layer_that_was_replaced_since_the_last_audit_is_named(train):
    loop = """
    if step == 3: model.middle = Middle()
    F.cross_entropy(model(x), y).backward(); opt.step()
    """
    run = train(script(LOG_OF_ZERO, loop=loop), ["--no-audits"])
    assert "The log operation in middle " in run.findings[0]["message"]
