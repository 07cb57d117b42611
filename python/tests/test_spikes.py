"""Spikes in the loss and the gradient norm. full/test_spike_causes.py has a language model's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from spiking import fixture, small, spikes_of, verdict
from ulpscope.observe.attention import AttentionLogits
from ulpscope.observe.operations import OperationWatch
from ulpscope.spikes.series import Series


def test_a_noisy_falling_loss_has_only_the_spike_that_was_put_in():
    noise = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    losses = (2 + 8 * 0.98 ** torch.arange(2000)) * (0.05 * noise).exp()
    losses[700] *= 1.8
    series = Series(least_rise=0.2, margin=2)
    assert [step for step, loss in enumerate(losses.tolist()) if series.add(loss)] == [700]
    assert not (series.has_wandered or series.shift)


def test_a_lasting_rise_within_the_noise_is_noted_once_with_its_first_step(train):
    script = small("""
        for step in range(150):
            x, y = batch(8)
            fit(x, y + (0.36 if step >= 100 else 0) * torch.randn_like(y))
    """)
    (finding,) = train(script).findings
    assert verdict(finding) == (pytest.approx(100, abs=3), "info", "unknown", None)
    assert "No single step stood out" in finding["message"]


def test_a_layer_that_begins_to_train_was_not_written_by_the_script(train):
    script = """
        class Heads(nn.Sequential):
            def forward(self, x, index):
                return self[index](x)

        model = Heads(*(nn.Linear(4, 4) for _ in range(6)))
        opt = torch.optim.SGD(model.parameters(), lr=0.2)
        for step in range(110):
            opt.zero_grad()
            x = torch.randn(1024, 4)
            loss = (model(x, int(step >= 97)) - 3 * torch.randn_like(x)).square().mean()
            (loss * (50 if step == 102 else 1)).backward()
            opt.step()
    """
    messages = [it["message"] for it in train(script).findings]
    assert any("jumped" in it for it in messages)
    assert not any("wrote" in it for it in messages), messages


def test_bad_samples_are_placed_under_a_scaler_and_the_run_is_unchanged(train):
    script = small("""
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)
    model.insert(2, nn.Dropout(0.05))
    x, y = batch()
    for step in range(60):
        opt.zero_grad()
        for part in range(2):
            for buffer, values in zip((x, y), batch()):
                buffer.copy_(values)
            if (step, part) == (45, 1):
                y[[3, 17]] += 9.8765
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x.clone()).float(), y.clone()) / 2
            scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update(64.0 * 2 ** (step % 3))
    print([it.sum().item().hex() for it in model.parameters()], torch.rand(1).item())
    """)
    run = train(script)
    [finding] = run.findings
    assert verdict(finding) == (45, "info", "batch", None)
    assert (finding["microBatch"], finding["samples"]) == (1, [3, 17])
    assert "had recovered" in finding["message"]
    assert run.stderr.count("The loss jumped") == 1
    assert run.stdout == train(script, None).stdout


def test_a_lasting_spike_names_the_last_checkpoint_that_is_still_from_before_it(train):
    run = train(
        small("""
        for step in range(70):
            if step == 45:
                opt.param_groups[0]["lr"] = 2.0
            if step % 20 == 0:
                torch.save(model.state_dict(), "next.pt")
                os.rename("next.pt", f"{step}.pt")
            if step % 7 == 0:
                torch.save(model.state_dict(), "latest.pt")
            fit(*batch())
        """)
    )
    [finding] = run.findings
    assert verdict(finding) == (46, "warning", "weights", "learning-rate")
    assert finding["checkpoint"] == str(run.folder / "40.pt")
    assert finding["checkpoint"] in run.stderr
    steps = run.events("step")
    assert [it["learningRate"] for it in steps[44:46]] == [0.02, 2.0]
    assert [it["layer"] for it in steps[4]["gradientShares"]] == ["0", "2"]
    assert sum(it["share"] for it in steps[4]["gradientShares"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("last_step", "severity"), [(45, "warning"), (99, "info")])
def test_a_batch_that_harms_the_weights_is_told_from_new_data(train, last_step, severity):
    run = train(
        small(f"""
        opt = torch.optim.SGD(model.parameters(), lr=0.3)
        for step in range(80):
            x, y = batch()
            if 45 <= step <= {last_step}:
                y += torch.randn(32, 4) * {3000 if severity == "warning" else 1.5}
            fit(x, y)
        """)
    )
    assert [verdict(it) for it in run.findings] == [(45, severity, "batch", None)]


def test_growing_attention_logits_are_blamed(train):
    run = train(fixture("pooling"))
    [finding] = spikes_of(run)
    assert (finding["mechanism"], finding["module"]) == ("attention-logits", "0")
    logits = {it["step"]: it.get("attentionLogit") for it in run.events("step")}
    assert logits[72] > 100 * logits[68]


@pytest.mark.parametrize("kind", ["fused", "module", "by hand"])
def test_the_largest_attention_logit_is_that_of_the_formula(kind):
    torch.manual_seed(0)
    x, layer = torch.randn(3, 5, 8), nn.MultiheadAttention(8, 2, batch_first=True)
    parts = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    q, k, v = (it.unflatten(-1, (2, 4)).transpose(1, 2) for it in parts)
    logits = AttentionLogits(lambda: None)
    watch = OperationWatch(logits.operation)
    watch.start()
    try:
        (100 * x).softmax(-1)  # a router's, or a vocabulary's
        if kind == "fused":
            F.scaled_dot_product_attention(q, k, v)
        elif kind == "module":
            layer(x, x, x)
        else:
            F.softmax(q @ k.mT / 2, dim=-1)
    finally:
        watch.stop()
    assert logits.largest() == (pytest.approx((q @ k.mT / 2).max().item()), None)
