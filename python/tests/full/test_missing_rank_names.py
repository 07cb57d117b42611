"""Without any one private name of another library, training goes on and the record says so."""

import os
import subprocess
import sys
import textwrap

import pytest
from test_fault_tolerance import CONTROLLER, REFUSAL, isolation

from attempts import report_of
from ranks import records_of, workers
from renamed import probe_without, under
from test_replicas import ADAM
from trainer import HANG_SECONDS, PRELUDE

DDP = f"""
    import torch.distributed.checkpoint as dcp
    model = DDP(model); {ADAM}
    with model.join():
        fit(model, opt, range(3))
    state = dict(model=model.state_dict())
    dcp.save(state, checkpoint_id="saved"); dcp.load(state, checkpoint_id="saved")
    fit(model, opt, range(3)); tell(model)
"""
FSDP = f"""
    shard(model); {ADAM}
    fit(model, opt, range(4), gain=lambda step: float((rank, step) != (1, 3))); tell(model)
"""
USES = {
    DDP: "_update_default_pg _get_default_store _world _module_parameters _comm_hooks _get_backend "
    "_timeout _get_sequence_number_for_group _process_group _throw_on_early_termination "
    "_save_state_dict _load_state_dict",
    FSDP: "_get_fsdp_state _mp_policy",
}


@pytest.mark.parametrize(
    ("name", "body"),
    [pytest.param(name, body, id=name) for body, names in USES.items() for name in names.split()],
)
def test_without_one_of_torchs(start, tmp_path, name, body):
    script = tmp_path / "job.py"
    script.write_text(PRELUDE + textwrap.dedent(workers(body)))
    run = start(under(probe_without(name, tmp_path), script), None).finish()
    assert (run.exit_code, len(run.stdout.splitlines())) == (0, 2), run.stderr
    records = records_of(run.run_dir)
    findings = [finding for record in records for finding in record.findings]
    gaps = [gap for record in records for gap in record.events("gap")]
    assert any(name in told["message"] for told in gaps + findings), run.stderr
    origins = [(it["rank"], it["step"]) for it in findings if "fromRank" not in it]
    assert origins == ([(1, 3)] if body is FSDP else [])


@pytest.mark.parametrize(
    ("name", "script"),
    [
        pytest.param(name, script, id=name)
        for script, names in (
            (REFUSAL, "_quorum _client _apply_pending_state_dict"),
            (CONTROLLER, "_context _run_supervise"),
        )
        for name in names.split()
    ],
)
def test_without_one_of_torchfts_or_monarchs(tmp_path, name, script):
    (tmp_path / "job.py").write_text(script)
    env = {**os.environ, "PYTHONPATH": str(probe_without(name, tmp_path / "probe"))}
    probe = ["-m", "ulpscope", "--dir=run"] if script is CONTROLLER else []
    command = [*isolation(), sys.executable, *probe, "job.py", "none"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=5 * HANG_SECONDS)
    report = report_of(tmp_path / "run")
    assert any(name in gap["message"] for gap in report["gaps"])
    assert sum(process["finishedSteps"] >= 10 for process in report["processes"]) == 2
