import runpy
from pathlib import Path


def test_the_findings_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "findings_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run scripts/findings_reference.py."
