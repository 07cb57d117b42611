"""Findings from automatic profiles, and profiles that an editor asks for."""

import pytest

from editor import Editor
from precision import DIGEST, REPORTS, SILENT, check_silent_case, script_with
from trainer import FIXTURES

EXAMPLE = FIXTURES.parents[1] / "examples" / "bf16_plateau" / "train.py"


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("case_36.py", "hidden-overflow", "gradients are zero"),
        ("case_39.py", "hidden-overflow", "in down overflowed float16"),
    ],
)
def test_an_overflow_outside_the_trained_model(train, name, kind, words):
    found = check_silent_case(train, name)
    assert found["kind"] == kind
    assert words in found["message"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("code_index", "flipped-decisions"),
        ("merge_drift", "state-drift"),
        ("wavelengths", "precision-loss"),
    ],
)
def test_each_measurement_gives_its_kind(train, name, kind):
    script = REPORTS / f"{name}.py"
    (found,) = train(script_with(script)).findings
    assert (found["kind"], found["step"]) == (kind, 1)
    assert "# origin" in script.read_text().splitlines()[found["line"] - 1]


def test_the_example_stalls_until_its_line_is_in_float32(train, tmp_path):
    run = train(script_with(EXAMPLE, "--steps=100"))
    (found,) = run.findings
    lines = EXAMPLE.read_text().splitlines()
    assert lines.pop(found["line"] - 1).strip() == "hour = hour.to(torch.bfloat16)"
    (tmp_path / "fixed.py").write_text("\n".join(lines))
    fixed = train(script_with(tmp_path / "fixed.py", "--steps=100"))
    assert fixed.findings == []
    assert float(fixed.stdout.split()[-1]) < float(run.stdout.split()[-1]) / 5


STATE = """
    model = nn.Linear(16, 16)
    for name in ("sum", "fresh", "kahan", "carry", "fast", "noisy", "copied"):
        model.register_buffer(name, (1 + torch.rand(256)).bfloat16())
    model.carry.zero_()
    model.fast.copy_(model.copied)
    wide = model.copied.float()
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(6):
        opt.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        opt.step()
        change = 1e-3 * torch.rand(256)
        model.sum += change  # in place
        model.fresh = (model.fresh + change).bfloat16()  # replaced
        model.carry += change
        old = model.kahan.clone()
        model.kahan += model.carry
        model.carry += old - model.kahan
        model.fast.lerp_((wide + 0.02).bfloat16(), 0.1)
        bits = (model.noisy.float() + change).view(torch.int32) + torch.randint(1 << 16, (256,))
        model.noisy.copy_((bits.int() & -65536).view(torch.float32))
        wide += change
        model.copied += wide - model.copied
"""


def test_lost_updates_of_any_tensor_are_told_from_harmless_ones(train):
    run = train(STATE + DIGEST)
    assert {(it["kind"], it["module"], it["line"]) for it in run.findings} == {
        ("lost-state-update", "sum", run.line_of("# in place")),
        ("lost-state-update", "fresh", run.line_of("# replaced")),
    }
    assert run.stdout == train(STATE + DIGEST, None).stdout


def test_an_optimizer_with_a_remainder_is_healthy(train, tmp_path):
    shorter = tmp_path / "kahan.py"
    source = (SILENT / "healthy_13.py").read_text().replace("range(400)", "range(20)")
    # In torch 2.6 the default is bfloat16's epsilon, 0.008, which really does shift the gradients.
    shorter.write_text(source.replace("RMSNorm(32)", "RMSNorm(32, eps=1.2e-7)"))
    run = train(script_with(shorter))
    assert run.findings == []
    assert any(it.get("carried") for it in run.events("profile")[-1]["state"])


def test_what_if_gives_the_profiles_verdict_on_a_fault_in_the_clipping(start):
    run = start(SILENT / "case_36.py", ["--wait"])
    editor = Editor.attach(run)
    editor.next_event("resumed")
    editor.next_event("stopped")
    answer = editor.ask("whatIf", dtype="float32")
    assert answer["verdict"] == "precision"
    assert "With this line in float32" in answer["message"]


def test_an_editor_asks_for_a_profile_and_cancels_another(start):
    script = """
        import os, time
        model = nn.Linear(8, 8)
        opt = torch.optim.SGD(model.parameters(), lr=1e-2)
        while not os.path.exists("done"):
            while os.path.exists("hold"):
                time.sleep(0.01)
            with torch.autocast("cpu", torch.bfloat16):
                model(torch.randn(4, 8)).float().square().mean().backward()
            opt.step()
            opt.zero_grad()
    """
    run = start(script, ["--no-audits", "--wait"])
    editor = Editor.attach(run)
    editor.ask("profile")
    profile = editor.next_event("profile")
    assert profile["asked"] and profile["lines"][0]["line"] == run.line_of("model(torch")

    editor.ask("pause")
    editor.next_event("stopped")
    (run.folder / "hold").touch()
    editor.ask("profile")
    editor.ask("continue")
    editor.next_event("profiling", state="recording")
    editor.ask("cancelProfile")
    (run.folder / "hold").unlink()
    editor.next_event("profiling", state="cancelled")
    (run.folder / "done").touch()
    assert run.finish().exit_code == 0
    assert len(run.events("profile")) == 1


STOPPED = """
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)
    class Middle(nn.Module):
        def forward(self, h):
            return F.dropout(WRAP((h + 100) - 100), 0.1)  # coarse
    model = nn.Sequential(nn.Linear(16, 64), Middle(), nn.Linear(64, 16))
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(3):
        opt.zero_grad()
        for x in torch.randn(2, 64, 16):
            with torch.autocast("cpu", torch.bfloat16):
                out = model(x)
            (out - x).square().mean().backward()
        opt.step()
"""


def stopped_at_first_step(start, script):
    run = start(script + DIGEST, ["--no-audits", "--wait"])
    editor = Editor.attach(run, [{"on": "layer", "layer": "0"}])
    editor.next_event("stopped", reason="breakpoint")
    return run, editor


def test_the_stopped_step_gets_the_profile_that_recording_it_gives(start, train):
    script = STOPPED.replace("WRAP", "")
    run, editor = stopped_at_first_step(start, script)
    assert editor.ask("profileStop") == {"step": 0}
    editor.ask("leave")
    recorded = train(script + DIGEST, ["--no-audits", "--profile-at=0"])
    assert run.finish().stdout == recorded.stdout
    (ours,), (theirs,) = run.events("profile"), recorded.events("profile")
    assert ours["replayed"] and ours["lines"][0]["line"] == run.line_of("# coarse")
    assert ours["error"] == pytest.approx(theirs["error"], rel=1e-3)
    assert {it["line"] for it in ours["lines"]} == {it["line"] for it in theirs["lines"]}


def test_a_stopped_step_that_cannot_be_profiled_says_which_one_is(start):
    run, editor = stopped_at_first_step(start, STOPPED.replace("WRAP", "Same.apply"))
    assert editor.ask("profileStop") == {"step": 1}
    editor.ask("leave")
    assert [it["step"] for it in run.finish().events("profile")] == [1]
    assert "The next step will be" in run.events("profiling")[0]["message"]
