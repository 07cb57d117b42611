"""The scripts rebuilt from public bug reports, and their healthy look-alikes."""

import json

import pytest

from ranks import records_of
from trainer import FIXTURES

CASES = FIXTURES / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
NON_FINITE = ["case_01.py", "case_02.py", "case_04.py", "case_06.py", "case_15.py", "case_19.py"]
# Rounding moves their faults, at times past the end of the run.
CHAOTIC = ["case_01.py", "case_15.py"]
FAILING = [name for name, case in EXPECTED.items() if not case["healthy"]]
HEALTHY = [name for name, case in EXPECTED.items() if case["healthy"]]

# Losses are printed to four digits, so the weights and the generator are hashed too.
FINGERPRINT = """
    import hashlib, runpy
    try:
        model = runpy.run_path({path!r}, run_name="__main__").get("model")
    finally:
        print(hashlib.sha256(torch.get_rng_state().numpy()).hexdigest())
    for tensor in model.state_dict().values() if model else []:
        print(hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy()).hexdigest())
"""


def reseeded(train, name, flags, folder):
    source = (CASES / name).read_text()
    for seed in range(20):
        (folder / name).write_text(source.replace("manual_seed(0)", f"manual_seed({seed})"))
        yield train(folder / name, flags)


def has_bad_loss(run):
    return any(isinstance(event.get("loss"), str) for event in run.events("step"))


@pytest.mark.parametrize(
    ("name", "flags"), [(n, []) for n in FAILING] + [(n, ["--no-audits"]) for n in NON_FINITE]
)
def test_the_only_finding_is_the_origin(train, name, flags, tmp_path):
    expected = EXPECTED[name]
    if name in CHAOTIC:
        run = next(run for run in reseeded(train, name, flags, tmp_path) if has_bad_loss(run))
    else:
        run = train(CASES / name, flags, exit_code=expected["exit_code"])
    findings = [finding for record in records_of(run.run_dir) for finding in record.findings]
    found, *others = findings
    if name in CHAOTIC:  # Whether it also has a passing spike depends on the CPU's last bits.
        others = [it for it in others if (it["kind"], it["severity"]) != ("loss-spike", "info")]
    # The spike that a fault causes is a finding too, which must blame the same line.
    same = ("loss-spike", "precision", found["line"])
    assert [(it["kind"], it.get("cause"), it["line"]) for it in others] in ([], [same]), run.stderr
    assert found["severity"] != "info"
    assert found["step"] == (run.first_bad_loss if name in CHAOTIC else expected["onset_step"])
    assert (found["phase"], found.get("module")) == (expected["phase"], expected["module"])
    assert found["file"] == str(run.script)
    assert found["line"] in [expected["line"], *expected.get("other_lines", [])]
    assert all(word in found["message"] for word in expected.get("words", []))
    assert run.stderr.count(found["message"]) == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_finding(train, name):
    run = train(CASES / name, ["--on-fault", "exit"])
    assert run.findings == []
    assert run.events("gap") == []


def test_gradients_that_underflow_after_a_faults_skips_are_its_consequence(train):
    script = """
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, backoff_factor=2**-8)
        for step in range(12):
            x = torch.randn(16, 8) * (1e6 if 2 <= step < 6 else 1)
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(x).float().square().mean()
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
    """
    (found,) = train(script).findings
    assert (found["kind"], found["step"]) == ("overflow", 2)
    assert "gradients underflow" in found["consequences"][-1]


def test_poisoned_statistics_are_named(train):
    (found,) = train(CASES / "case_19.py").findings
    assert "norm.running_mean, norm.running_var" in " ".join(found["consequences"])


@pytest.mark.parametrize("name", EXPECTED)
def test_training_is_the_same_bit_for_bit(train, name):
    script = FINGERPRINT.format(path=str(CASES / name))
    code = EXPECTED[name]["exit_code"]
    assert train(script, exit_code=code).stdout == train(script, None, exit_code=code).stdout
