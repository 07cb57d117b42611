"""The scripts rebuilt from public bug reports, and their healthy look-alikes."""

import json

import pytest

from trainer import FIXTURES

CASES = FIXTURES / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
NON_FINITE = ["case_01.py", "case_02.py", "case_04.py", "case_06.py", "case_15.py", "case_19.py"]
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


@pytest.mark.parametrize("name", NON_FINITE)
def test_the_first_finding_is_the_origin(train, name):
    expected = EXPECTED[name]
    found = train(CASES / name).findings[0]
    assert found["severity"] == "error"
    assert found["step"] == expected["first_bad_step"]
    assert (found["phase"], found["module"]) == (expected["phase"], expected["module"])
    assert found["file"] == str(CASES / name)
    assert found["line"] in [expected["line"], *expected.get("other_lines", [])]


@pytest.mark.parametrize("name", NON_FINITE)
def test_one_cause_is_one_finding_printed_once(train, name):
    run = train(CASES / name)
    assert len(run.findings) == 1
    assert run.stderr.count("Fix:") == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_finding(train, name):
    run = train(CASES / name, ["--on-fault", "exit"])
    assert run.findings == []
    assert run.events("gap") == []


def test_poisoned_statistics_are_named(train):
    (found,) = train(CASES / "case_19.py").findings
    assert "norm.running_mean, norm.running_var" in " ".join(found["consequences"])


@pytest.mark.parametrize("name", EXPECTED)
def test_training_is_the_same_bit_for_bit(train, name):
    script = FINGERPRINT.format(path=str(CASES / name))
    code = EXPECTED[name]["exit_code"]
    assert train(script, exit_code=code).stdout == train(script, None, exit_code=code).stdout
