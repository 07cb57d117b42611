"""Silent faults rebuilt from public reports, each beside its mended twin, on default settings."""

import pytest

from precision import EXPECTED, REPORTS, SILENT, check_silent_case, script_with


@pytest.mark.parametrize("name", EXPECTED)
def test_a_silent_case_is_found_on_its_line(train, name):
    check_silent_case(train, name)


def test_kahan_summation_is_healthy(train):
    assert train(script_with(SILENT / "healthy_13.py")).findings == []


SCRIPTS = sorted([*REPORTS.glob("*.py"), *REPORTS.with_name("kinds").glob("*.py")])


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda it: it.stem)
def test_a_report_is_found_on_its_line(train, script):
    (found,) = train(script_with(script)).findings
    assert "# origin" in script.read_text().splitlines()[found["line"] - 1]
    assert train(script_with(script, "--fixed")).findings == []
