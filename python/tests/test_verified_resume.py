"""A resume is compared with what was saved, and with the dtype policy."""

import pytest
import torch

from ranks import records_of
from ulpscope.observe.fingerprint import difference, fingerprints

SCRIPT = """
    import os
    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 2))
        return model, torch.optim.AdamW(model.parameters())
    def fit(steps):
        for _ in range(steps):
            opt.zero_grad(); model(torch.randn(4, 8)).square().mean().backward(); opt.step()
    model, opt = build()
    fit(3)
    weights, state = model.state_dict(), opt.state_dict()
    {saving}
    torch.save(dict(model=weights, optimizer=state), "draft.pt")
    os.replace("draft.pt", "last.pt")
    fit(2)
    del model, opt, weights, state
    model, opt = build()
    loaded = torch.load("last.pt")
    {loading}
    model.load_state_dict(loaded["model"], strict=False)  # load
    opt.load_state_dict(loaded["optimizer"])
    {after}
    fit(2)
"""
TO_BF16 = "weights = {key: value.bfloat16() for key, value in weights.items()}"


def resume(train, flags=(), saving="", loading="", after=""):
    run = train(SCRIPT.format(saving=saving, loading=loading, after=after), flags)
    (record,) = records_of(run.run_dir)
    return run, record.events("verification")[-1]


def test_a_sound_resume_is_verified_against_the_save(train):
    run, told = resume(train, ["--checkpoint-dtype", "float32"])
    assert run.findings == []
    assert (told["outcome"], told["step"], told["tensors"]) == ("same", 3, 6 * 4)
    assert "saved after 3 steps" in told["message"]


@pytest.mark.parametrize(
    ("change", "severity", "name", "words"),
    [
        ({"saving": TO_BF16}, "warning", "0.weight", "to bfloat16"),
        ({"loading": "loaded['model']['2.weight'][3, 5] += 1e-6"}, "error", "2.weight", "other"),
        ({"loading": "del loaded['model']['3.bias']"}, "error", "3.bias", "no such key"),
        ({"after": "model[3].reset_parameters()"}, "warning", "3.weight", "after loading"),
        (
            {"loading": "loaded['optimizer']['state'][2]['exp_avg'].zero_()"},
            "error",
            "2.weight",
            "exp_avg",
        ),
    ],
)
def test_the_tensor_that_differs_from_the_save_is_named(train, change, severity, name, words):
    run, told = resume(train, **change)
    (found,) = run.findings
    assert (found["kind"], found["severity"], found["module"]) == (
        "resume-mismatch",
        severity,
        name,
    )
    assert words in found["message"]
    assert found["line"] == run.line_of("# load")
    assert (told["outcome"], told["finding"]) == ("differs", found["id"])


@pytest.mark.parametrize(
    "saving",
    [
        # As after a dozen saves of a large model, in quick succession.
        "import tampering; tampering.use_up_time_budgets(); fit(1)",
        "torch.save(dict(labels=[]), 'data.pt'); fit(1); torch.load('data.pt')",
    ],
)
def test_every_checkpoint_can_be_verified_in_full(train, saving):
    script = SCRIPT.format(saving=saving, loading="", after="")
    script = script.replace("optimizer=state)", "optimizer=state, rest=torch.ones(6 * 1024))")
    (record,) = records_of(train(script).run_dir)
    told = record.events("verification")[-1]
    assert (told["outcome"], told["tensors"]) == ("same", 6 * 4)
    assert "saved after 4 steps" in told["message"]


def test_weights_that_are_clamped_before_every_forward_are_no_mismatch(train):
    clamp = "lambda m, args: [m[0].weight.data.clamp_(-0.1, 0.1), args][1]"
    run, told = resume(train, after=f"model.register_forward_pre_hook({clamp})")
    assert run.findings == []
    assert (told["outcome"], told["differing"]) == ("differs", ["0.weight"])


def test_a_layer_that_is_added_at_a_resume_is_no_mismatch(train):
    run = train("""
        model = nn.Sequential(nn.Linear(4, 4))
        opt = torch.optim.AdamW(model.parameters())
        model(torch.ones(4)).sum().backward(); opt.step()
        weights = {key: value + 1 for key, value in model.state_dict().items()}  # no known save
        opt.load_state_dict(opt.state_dict())
        model.append(nn.Linear(4, 2)).load_state_dict(weights, strict=False)
        opt.add_param_group({"params": list(model[1].parameters())})
        opt.zero_grad(); model(torch.ones(4)).sum().backward(); opt.step()
    """)
    assert run.findings == []


def test_a_checkpoint_of_other_weights_is_not_held_against_the_live_ones(train):
    run, told = resume(train, saving="weights = {k: v * 0.99 for k, v in weights.items()}")
    assert run.findings == []
    assert told["message"].endswith("what was loaded.")


def test_the_dtype_policy_is_applied_on_load(train):
    saving = "weights = {key: value.half() for key, value in weights.items()}"
    run, _ = resume(train, ["--checkpoint-dtype", "bfloat16"], saving=saving)
    (found,) = run.findings
    assert (found["kind"], found["severity"]) == ("dtype-policy", "error")
    assert "came as float16" in found["message"]


@pytest.mark.parametrize(("step", "severities"), [(0, []), (7, ["error"]), (None, ["warning"])])
def test_step_0_is_exempt_from_the_policy(train, step, severities):
    script = f"""
        model = nn.Linear(4, 4)
        torch.save(dict(model=model.state_dict(), step={step}), "start.pt")
        model.load_state_dict(torch.load("start.pt")["model"])
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(4)).sum().backward(); opt.step()
    """
    run = train(script, ["--checkpoint-dtype", "bfloat16"])
    assert [found["severity"] for found in run.findings] == severities


@pytest.mark.parametrize("shape", [(), (5,), (64, 64), (300, 1021), (1000, 333)])
def test_a_fingerprint_sees_any_change_and_tells_rounding_from_the_rest(shape):
    generator = torch.Generator().manual_seed(1)
    original = torch.randn(shape, generator=generator)
    changed = {"negated": -original, "zeroed": original * 0, "later": original + 1e-3}
    for index in torch.randint(original.numel(), (20,), generator=generator).tolist():
        flipped = original.clone()
        flipped.view(-1).view(torch.int32)[index] ^= 1 << index % 31
        changed[f"bit {index}"] = flipped
    if original.dim() == 2:
        changed |= {"rows swapped": original.flip(0), "columns swapped": original.flip(1)}
    same = {"wider": original.double(), "strided": original.t().contiguous().t()}
    rounded = {"bfloat16": original.bfloat16(), "float16": original.half().float()}
    prints = fingerprints({"original": original, **changed, **same, **rounded})

    found = {name: difference(value, prints["original"]) for name, value in prints.items()}
    assert {found[name] for name in changed} == {"other"}
    assert {found[name] for name in same} == {None}
    assert found["bfloat16"] == "bfloat16"
    assert found["float16"] == "float16"
