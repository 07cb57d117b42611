"""Follows updates that the script makes by hand, and gives each clip its update."""

import pytest
from test_skip_kinds import steps_of

from origins import BAD_STEP, LOG_OF_ZERO, SQRT_AT_ZERO, script
from test_loops import BACKWARD, CLIP, OPTIMIZER, origins

BY_HAND = "for p in model.parameters(): p.data -= 0.1 * p.grad"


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
