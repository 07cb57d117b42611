"""What-ifs and exports on the example and the cases, which are slow to reach their faults."""

import math
import subprocess
import sys

import pytest

from test_example import example
from test_what_if import finish, held, losses, names
from trainer import FIXTURES

CASES = FIXTURES / "cases"


def test_the_example_is_cured_by_promoting_the_layer_that_is_named(start):
    run, editor, stop = held(start, example())
    verdict = editor.ask("whatIf", dtype="float32")
    assert (verdict["verdict"], names(verdict)) == ("precision", [stop["frames"][0]["module"]])
    editor.ask("act", action="promote", layers=names(verdict), dtype="float32")
    assert finish(run, editor) == ["entry", "fault"]

    before, after = losses(run)[: stop["step"]], losses(run)[stop["step"] + 1 :]
    assert len(after) > 30
    assert all(map(math.isfinite, after))
    assert sum(after[-20:]) < min(sum(after[:20]), sum(before[-20:]))


@pytest.mark.parametrize(
    ("case", "verdict", "layers"),
    [
        ("steady_overflow", "precision", ["blocks.2.down"]),
        ("case_02", "data-or-maths", []),
        ("case_03", "precision", ["norm"]),
        ("case_04", "precision", []),
        ("case_06", "data-or-maths", []),
        ("case_15", "data-or-maths", []),
    ],
)
def test_the_cases_are_judged_and_left_as_they_were(start, train, case, verdict, layers):
    run, editor, _ = held(start, CASES / f"{case}.py")
    found = editor.ask("whatIf", dtype="float32")
    assert (found["verdict"], names(found)) == (verdict, layers), found
    finish(run, editor)
    if case in ("steady_overflow", "case_15"):
        assert run.stdout == train(CASES / f"{case}.py", None).stdout


@pytest.mark.parametrize(
    ("case", "failing"),
    [("steady_overflow", "output: torch.float16 [64, 32], 0 NaN, 1 Inf"), ("case_06", "gradient:")],
)
def test_an_exported_script_fails_as_the_layer_did(start, tmp_path, case, failing):
    _, editor, _ = held(start, CASES / f"{case}.py")
    _, metadata = editor.download("reproduction", at={}, withBatch=True)
    (tmp_path / "tensors.safetensors").write_bytes(editor.downloaded)
    (tmp_path / "reproduce.py").write_text(metadata["script"])
    ran = subprocess.run(
        [sys.executable, tmp_path / "reproduce.py"], capture_output=True, text=True
    )
    assert (ran.returncode, ran.stderr) == (1, ""), metadata["script"]
    assert failing in ran.stdout
    assert "finite in, NaN or Inf out" in metadata["script"]

    tensors, metadata = editor.download("reproduction", at={}, withBatch=False)
    assert set(tensors) <= {"weight", "bias"}
    assert "torch.rand(" in metadata["script"]
