"""What the profiler's tests share."""

import json

from trainer import FIXTURES

SILENT = FIXTURES / "silent"
REPORTS = FIXTURES / "reports"
EXPECTED = json.loads((SILENT / "expected.json").read_text())

_RUN = """
    import runpy, sys
    sys.argv[1:] = {arguments}
    runpy.run_path({path!r}, run_name="__main__")
"""

DIGEST = """
    import hashlib
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for tensor in model.state_dict().values():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    print(digest.hexdigest())
"""


def script_with(path, *arguments):
    return _RUN.format(path=str(path), arguments=list(arguments))


def _besides_spikes(run):
    """A case's large batches may make the loss jump, which is noted and is no warning."""
    return [it for it in run.findings if (it["kind"], it["severity"]) != ("loss-spike", "info")]


def check_silent_case(train, name):
    """The case has a finding on its origin, and its twin has none."""
    expected = EXPECTED[name]
    found = _besides_spikes(train(script_with(SILENT / name)))[0]
    assert found["severity"] != "info"
    assert found["file"] == str(SILENT / name)
    assert found["line"] in [expected["line"], *expected["other_lines"]]
    assert found["step"] >= expected["onset_step"]
    assert _besides_spikes(train(script_with(SILENT / name, "--fixed"))) == []
    return found
