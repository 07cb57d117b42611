"""The ways in which scripts end a step, other than one backward pass and an optimizer's step."""

import sys
import textwrap

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script
from ranks import findings_of, ranks_of, workers

BACKWARD = "loss = F.cross_entropy(model(x), y); loss.backward()\n"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.01)"
REPORT = "\nprint([p.sum().item() for p in model.parameters()], torch.rand(1).item())"

SKIPS = {
    "by the norm": BACKWARD + f"if {CLIP}.isfinite(): opt.step()",
    "by the loss": BACKWARD + "if loss.isfinite(): opt.step()",
    "before backward": """
        loss = F.cross_entropy(model(x), y)
        if loss.item() != loss.item(): continue
        loss.backward()
        opt.step()
    """,
    "with gradients zeroed after the next forward": """
        loss = F.cross_entropy(model(x), y)
        model.zero_grad(set_to_none=False)
        loss.backward()
        if loss.isfinite(): opt.step()
    """,
    "with gradients set to None by hand": BACKWARD
    + "if loss.isfinite(): opt.step()\nfor p in model.parameters(): p.grad = None",
}
FAULTS = {"forward": LOG_OF_ZERO, "backward": SQRT_AT_ZERO}


def origins(run):
    return [(it["step"], it["phase"], it["line"]) for it in run.findings]


def skipped(run):
    assert [it["step"] for it in run.events("step")] == list(range(8))
    return [it["step"] for it in run.events("step") if it.get("skipped")]


@pytest.mark.parametrize("name", SKIPS)
def test_a_skip_by_the_script_is_a_skipped_step_with_its_origin(train, name):
    source = script(LOG_OF_ZERO, loop=SKIPS[name])
    if "zeroed" in name or "by hand" in name:
        source = source.replace("    opt.zero_grad()\n", "")
    run = train(source + REPORT)
    assert origins(run) == [(BAD_STEP, "forward", run.line_of("# origin"))]
    assert "The script skipped the update" in run.stderr
    assert skipped(run) == [BAD_STEP]
    assert run.stdout == train(source + REPORT, None).stdout


def test_skips_in_a_row_are_one_finding(train):
    fault = SQRT_AT_ZERO.replace("when_bad(0, 1)", "(not 4 <= step <= 6)")
    loop = f"""
        loss = F.cross_entropy(model(x), y)
        model.zero_grad()
        loss.backward()
        if {CLIP}.isfinite(): opt.step()
    """
    run = train(script(fault, loop=loop).replace("    opt.zero_grad()\n", ""))
    assert origins(run) == [(4, "backward", run.line_of("# origin"))]
    assert skipped(run) == [4, 5, 6]


def test_a_skip_for_a_large_norm_is_counted_for_both_optimizers(train):
    setup = """
        opt = torch.optim.AdamW(model.stem.parameters())
        other = torch.optim.SGD([*model.middle.parameters(), *model.head.parameters()], lr=0.1)
    """
    loop = BACKWARD + f"{CLIP}\nif step != 3: other.step(); opt.step()\nother.zero_grad()"
    run = train(script(loop=loop, setup=setup))
    steps = [(it["step"], it.get("skipped", False)) for it in run.events("step")]
    assert steps == [(step, step == 3) for step in range(8) for _ in range(2)]
    assert run.findings == []


def test_a_dropped_micro_batch_is_reported_and_is_no_step(train):
    loop = """
        for part in range(2):
            loss = F.cross_entropy(model(x), y)
            if not loss.isfinite(): continue
            loss.backward()
        opt.step()
    """
    fault = LOG_OF_ZERO.replace("when_bad(0, 1)", "when_bad(part, 1)")
    run = train(script(fault, loop=loop))
    assert origins(run) == [(BAD_STEP, "forward", run.line_of("# origin"))]
    assert skipped(run) == []


def test_clipping_each_sample_is_no_skip(train):
    loop = f"""
        sums = [torch.zeros_like(p) for p in model.parameters()]
        for at in range(3):
            F.cross_entropy(model(x[at, None]), y[at, None]).backward()
            {CLIP}
            for total, p in zip(sums, model.parameters()): total += p.grad
            model.zero_grad()
        for total, p in zip(sums, model.parameters()): p.grad = total
        opt.step()
    """
    run = train(script(loop=loop))
    assert (skipped(run), run.findings) == ([], [])


def test_a_hand_written_loss_scale_may_overflow(train):
    loop = f"""
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        (loss * scale).backward()
        for p in model.parameters(): p.grad /= scale
        if {CLIP}.isfinite(): opt.step()
        else: scale /= 64
    """
    run = train(script(loop=loop, setup="scale = 2.0**27"))
    assert (skipped(run), run.findings) == ([0, 1], [])


@pytest.mark.parametrize("phase", FAULTS)
@pytest.mark.parametrize("check", [f"assert {CLIP}.isfinite()", CLIP[:-1] + ", 2, True)"])
def test_an_assertion_on_the_norm_gets_the_origin(train, check, phase):
    run = train(script(FAULTS[phase], loop=f"{BACKWARD}{check}\nopt.step()"), exit_code=1)
    assert origins(run) == [(BAD_STEP, phase, run.line_of("# origin"))]


def in_a_function(phase, leave):
    """A script whose model is freed when it leaves its loop."""
    checks = {
        "forward": f"loss = model(x).sum()\nif not loss.isfinite(): {leave}\nloss.backward()",
        "backward": f"{BACKWARD}if not {CLIP}.isfinite(): {leave}",
    }
    head, body = script(FAULTS[phase], loop=f"{checks[phase]}\nopt.step()").split("model = Model()")
    body = textwrap.indent(f"global step\nmodel = Model(){body}", "    ")
    return f"import sys\n{head}def main():\n{body}\nmain()"


@pytest.mark.parametrize("phase", FAULTS)
@pytest.mark.parametrize("how", [[], ["--exec", sys.executable]], ids=["module", "command"])
def test_an_exit_at_a_nan_gets_the_origin(train, phase, how):
    run = train(in_a_function(phase, "sys.exit(1)"), ["--no-audits", *how], exit_code=1)
    found = [(it["step"], it["phase"], it["line"]) for it in findings_of(run)]
    assert found == [(BAD_STEP, phase, run.line_of("# origin"))]


@pytest.mark.parametrize("phase", FAULTS)
def test_a_return_at_a_nan_is_reported_though_the_model_is_gone(train, phase):
    (found,) = train(in_a_function(phase, "return"), ["--no-audits"]).findings
    assert (found["kind"], found["step"], found["phase"]) == ("non-finite", BAD_STEP, phase)
    assert "the model no longer exists" in found["message"]


PLAIN_CLASS = """
    class Plain:
        def __init__(self, weights):
            self.weights = list(weights)
        def zero_grad(self):
            for p in self.weights: p.grad = None
        @torch.no_grad()
        def step(self):
            torch._foreach_add_(self.weights, [p.grad for p in self.weights], alpha=-0.1)
    opt = Plain(model.parameters())
"""
COMPILED = "update = torch.compile(lambda: opt.step(), backend='eager')"
# As with inductor's kernels, which take a minute to build.
HIDDEN = """
    def update():
        with torch._C.DisableTorchFunction(): opt.step()
"""
UPDATES = {
    "a plain class": "opt.step()",
    "in place": "with torch.no_grad():\n    for p in model.parameters(): p -= 0.1 * p.grad",
    "through data": "for p in model.parameters(): p.data.add_(p.grad, alpha=-0.1)",
    "by assignment": "for p in model.parameters(): p.data = p.data - 0.1 * p.grad",
}
OPTIMIZER = "opt = torch.optim.AdamW(model.parameters(), lr=1e-3)\n"


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_without_an_optimizer_is_a_step(train, name):
    loop = 2 * BACKWARD + UPDATES[name]
    source = script(SQRT_AT_ZERO, loop=loop, setup=PLAIN_CLASS).replace(OPTIMIZER, "") + REPORT
    run = train(source)
    assert origins(run) == [(BAD_STEP, "backward", run.line_of("# origin"))]
    assert (skipped(run), run.events("gap")) == ([], [])
    assert run.stdout == train(source, None).stdout


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_compiled_update_is_checked(train, is_plain):
    setup = PLAIN_CLASS + HIDDEN if is_plain else COMPILED
    source = script(LOG_OF_ZERO, loop=2 * BACKWARD + "update()", setup=setup)
    run = train(source.replace(OPTIMIZER, "") if is_plain else source)
    assert origins(run) == [(BAD_STEP, "forward", run.line_of("# origin"))]
    assert [it["step"] for it in run.events("step")] == list(range(is_plain, 8))
    assert [gap.get("unwatched") for gap in run.events("gap")] == [True] * is_plain


@pytest.mark.parametrize("phase", FAULTS)
def test_gradients_in_main_grad(train, phase):
    setup = """
        def move(p):
            p.main_grad += p.grad
            p.grad = None
        for p in model.parameters():
            p.main_grad = torch.zeros_like(p)
            p.register_post_accumulate_grad_hook(move)
        class Descent(torch.optim.Optimizer):
            def step(self):
                print(torch.cat([p.main_grad.flatten() for p in model.parameters()]).norm().item())
                for p in model.parameters():
                    p.data -= 0.1 * p.main_grad
                    p.main_grad.zero_()
        opt = Descent(model.parameters(), {})
    """
    loop = f"{BACKWARD}model.zero_grad()\n{BACKWARD}opt.step()"
    source = script(FAULTS[phase], loop=loop, setup=setup)
    run = train(source)
    assert origins(run) == [(BAD_STEP, phase, run.line_of("# origin"))]
    norms = [it["gradNorm"] for it in run.events("step")[:BAD_STEP]]
    assert norms == pytest.approx(list(map(float, run.stdout.split()[:BAD_STEP])), rel=1e-4)
    assert run.stdout == train(source, None).stdout


CHUNKS = """
    hidden = model(x)
    cut, total = hidden.detach().requires_grad_(), 0
    for at in range({count}):
        logits = {head}
        loss = F.cross_entropy(logits, y[at % 16, None]){fault}
        loss.backward()
        total += loss.item()
    hidden.backward(cut.grad)
    print(total)
    opt.step()
"""
HEADS = {"a module": "head(cut[at % 16, None])", "a function": "cut[at % 16, None] @ head.weight"}
IN_CHUNK = {
    "forward": " + (logits.abs() * when_bad(at != 2, 1)).log().sum()  # origin",
    "backward": " + (logits.abs() * when_bad(at != 2, 1)).sqrt().sum()  # origin",
}


@pytest.mark.parametrize("phase", FAULTS)
@pytest.mark.parametrize(
    ("head", "count", "is_in_chunk"),
    [("a module", 4, True), ("a function", 4, True), ("a module", 80, False)],
)
def test_backward_for_each_chunk_of_the_loss(train, phase, head, count, is_in_chunk):
    setup = "head = nn.Linear(3, 3); opt.add_param_group({'params': head.parameters()})"
    loop = CHUNKS.format(count=count, head=HEADS[head], fault=IN_CHUNK[phase] * is_in_chunk)
    middle = "return self.fc(x)" if is_in_chunk else FAULTS[phase]
    run = train(script(middle, loop=loop, setup=setup), ["--no-audits"])
    assert origins(run) == [(BAD_STEP, phase, run.line_of("# origin"))]
    losses = [it["loss"] for it in run.events("step")[:BAD_STEP]]
    assert losses == pytest.approx(list(map(float, run.stdout.split()[:BAD_STEP])), rel=1e-4)


def test_an_assertion_in_a_sharded_model_gets_the_block(train):
    body = f"""
        model = shard(model)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            model(torch.randn(4, 8), float(step != 3)).square().mean().backward()
            assert {CLIP}.full_tensor().isfinite()
            opt.step()
    """
    records = ranks_of(train(workers(body), exit_code=1))
    assert {(it["step"], it["module"]) for r in records for it in r.findings} == {(3, "second")}


def test_models_that_take_turns_each_get_their_own_fault_once(train):
    script = """
        class Root(nn.Linear):
            def forward(self, x, step):
                return (super().forward(x).abs() - 9 * (step == 1)).sqrt()

        class Log(nn.Linear):
            def forward(self, x, step):
                return (super().forward(x).abs() - 9 * (step == 3)).log()

        models = [Root(4, 4), Log(4, 4)]
        optimizers = [torch.optim.SGD(it.parameters(), lr=1e-3) for it in models]
        for step in range(6):
            for model, opt in zip(models, optimizers):
                opt.zero_grad()
                model(torch.randn(8, 4), step).mean().backward()
                opt.step()
    """
    assert [(it["step"], it["op"]) for it in train(script).findings] == [(1, "sqrt"), (3, "log")]
