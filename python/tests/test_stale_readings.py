"""No operation is blamed on a reading from before a write, or on one of other memory."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, script

# With torch functions disabled, a write is as invisible to the probe as one from C++.
UNSEEN = """
    def write(tensor, value):
        with torch._C.DisableTorchFunction():
            tensor.data.view(-1)[0] = value

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, make):
            y = make(x)
            with torch._C.DisableTorchFunction():
                y.data.copy_(x)
            return y

        backward = staticmethod(lambda ctx, gradient: (gradient, None))
"""
STEP = "loss.backward(); opt.step()"
IN_DEVICE_ORDER = """
    from ulpscope.observe.measure import Reading
    Reading.is_known_finite = False
"""
BOTH_WAYS = pytest.mark.parametrize("device", ["", IN_DEVICE_ORDER], ids=["host", "as on a GPU"])


def job(loss, device, middle="return self.fc(x)"):
    return script(middle, setup=UNSEEN + device, loop=f"{loss}\n{STEP}")


@BOTH_WAYS
@pytest.mark.parametrize("use", ["(z * 2)", "z.mul_(2)", "(z[:2] @ z.T)", "torch.cat([z, z])"])
def test_an_unseen_write_is_reported_as_one(train, device, use):
    loss = f"z = model(x) + 1; write(z, when_bad(torch.nan, 0))\nloss = {use}.mean()  # use"
    run = train(job(loss, device))
    (found,) = run.findings
    assert (found["kind"], found["step"]) == ("non-finite", BAD_STEP)
    assert found["line"] == run.line_of("# use")
    assert "has written to it" in found["message"]
    assert "another rank" not in found["message"]


@BOTH_WAYS
@pytest.mark.parametrize(
    "loss",
    [
        "loss = Fused.apply(model(x), torch.zeros_like).square().mean()",
        "loss = Fused.apply(model(x), torch.empty_like).T.square().mean()",
        "z = model(x) * 1; z[:, 0].zero_(); loss = z.square().mean()",
        "z = model(x); z[:, 0].zero_(); loss = z[:, 1].square().mean()",
        "z = torch.empty(2, 16, 3).fill_(0); z[0].copy_(model(x)); z[1].add_(1); loss = z[0].sum()",
        "loss = torch.ones((), requires_grad=True) * model(x).sum().item()",
    ],
    ids=[
        "into zeros",
        "into empty",
        "a part reset",
        "a part of the output reset",
        "by parts",
        "a number",
    ],
)
def test_the_origin_is_found_behind_a_write(train, device, loss):
    run = train(job(loss, device, LOG_OF_ZERO), ["--no-audits"])
    (found,) = run.findings
    assert (found["kind"], found["line"]) == ("invalid-operation", run.line_of("# origin"))


@BOTH_WAYS
@pytest.mark.parametrize("mask", ["torch.inf", "-torch.inf"])
@pytest.mark.parametrize("z", ["model(x)", "model(x) * 1"])
@pytest.mark.parametrize("middle", [LOG_OF_ZERO, "return self.fc(x)"], ids=["model", "mask"])
def test_a_mask_in_a_part_of_a_tensor_explains_only_itself(train, device, mask, z, middle):
    use = "torch.where(z.isinf(), 0, z)" if middle == LOG_OF_ZERO else "(z * when_bad(0, 1))"
    loss = f"z = {z}; z[:, 0].fill_({mask})\nloss = {use}.clamp(-9, 9).sum()  # use"
    run = train(job(loss, device, middle), ["--no-audits"])
    (found,) = run.findings
    expected = (
        ("invalid-operation", "# origin") if "log" in middle else ("mask-arithmetic", "# use")
    )
    assert (found["kind"], found["line"]) == (expected[0], run.line_of(expected[1]))


def test_an_unseen_write_beside_a_mask_is_not_blamed_on_the_mask(train):
    loss = """
z = model(x).index_fill(1, torch.tensor([2]), -torch.inf); write(z, when_bad(torch.nan, 0))
loss = z.softmax(1)[:, 0].sum()"""
    (found,) = train(job(loss, "")).findings
    assert "has written to it" in found["message"]


@pytest.mark.parametrize("flags", [[], ["--no-audits"]], ids=["live", "replayed"])
@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("outputs", ["z.chunk(2)", "z.mean(1).view(2, -1).mean(1).unbind()"])
def test_outputs_that_share_their_memory(train, flags, bad, outputs):
    divisor = f"torch.ones(16, 1).index_fill(0, torch.tensor([{bad * 8}]), when_bad(0, 1))"
    loop = "first, second = model(x); loss = first.square().mean() + second.square().mean()"
    source = script(f"return self.fc(x) / {divisor}  # origin", loop=f"{loop}\n{STEP}")
    source = source.replace(
        "return self.head(self.middle(x))", f"z = self.middle(x); return {outputs}"
    )
    run = train(source, flags)
    (found,) = [it for it in run.findings if it["severity"] == "error"]
    assert (found["kind"], found["line"]) == ("invalid-operation", run.line_of("# origin"))


@BOTH_WAYS
def test_a_gradient_that_a_hook_spoils_is_not_blamed_on_the_next_operation(train, device):
    loss = "z = model(x).tanh(); z.register_hook(lambda it: it / when_bad(0, 1)); loss = z.sum()"
    (found,) = train(job(loss, device)).findings
    assert (found["kind"], found["step"]) == ("non-finite", BAD_STEP)


@BOTH_WAYS
def test_a_gradient_that_a_hook_cleans_is_not_blamed(train, device):
    loss = """
z = (model(x).abs() * when_bad(0, 1)).sqrt()  # origin
clean = z * 1
clean.register_hook(lambda it: torch.ones_like(it))
loss = (clean * clean).sqrt().sum()"""
    run = train(job(loss, device), ["--no-audits"])
    (found,) = run.findings
    assert (found["kind"], found["line"]) == ("singular-gradient", run.line_of("# origin"))
