"""Silent faults rebuilt from public reports, each beside its mended twin, on default settings."""

import pytest

from precision import EXPECTED, REPORTS, SILENT, check_silent_case, script_with

# Why each of these gets no finding.
MISSED = {
    "divergence": "the products alone cause most of its error",
    "fused_loss": "its fault is inside a custom backward",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_silent_case_is_found_on_its_line(train, name):
    check_silent_case(train, name)


def test_kahan_summation_is_healthy(train):
    assert train(script_with(SILENT / "healthy_13.py")).findings == []


@pytest.mark.parametrize("script", sorted(REPORTS.glob("*.py")), ids=lambda it: it.stem)
def test_a_report_is_found_on_its_line_or_not_at_all(train, script):
    findings = train(script_with(script)).findings
    assert len(findings) == (script.stem not in MISSED)
    for found in findings:
        assert "# origin" in script.read_text().splitlines()[found["line"] - 1]
    assert train(script_with(script, "--fixed")).findings == []
