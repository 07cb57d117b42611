"""Each cause of a spike beside its calm twin, noisy healthy runs, and jobs of several ranks."""

import pytest

from ranks import ranks_of, workers
from spiking import fixture, small, spikes_of, verdict
from trainer import FIXTURES

LINES = (FIXTURES / "spikes" / "train.py").read_text().splitlines()
ROUNDING = next(at for at, line in enumerate(LINES, 1) if "rounds the positions" in line)

CAUSES = {
    "samples": ((60, "info", "batch", None), {"samples": [3, 4, 5, 6, 20]}),
    "tokens": ((60, "info", "batch", None), {"tokens": [12, 13, 14, 15]}),
    "precision": ((60, "info", "precision", None), {"line": ROUNDING}),
    "write": ((60, "info", "weights", "write"), {"module": "head.weight"}),
    "learning-rate": ((61, "warning", "weights", "learning-rate"), {}),
    "optimizer-state": ((61, "info", "weights", "optimizer-state"), {}),
    "factor": ((60, "info", "unknown", None), {}),
}
NOISY = [
    *("one_sample", "two_samples", "harder_data", "alternating_data", "curriculum", "folds"),
    *(
        "warm_restarts",
        "heavy_tails",
        "gan",
        "reinforce",
        "q_learning",
        "bootstrapping",
        "diffusion",
    ),
]


@pytest.mark.parametrize("fault", CAUSES)
def test_a_cause_is_found_and_the_run_is_unchanged(train, fault):
    run, (expected, fields) = train(fixture("train", FAULT=fault)), CAUSES[fault]
    [finding] = spikes_of(run)
    assert verdict(finding) == expected
    assert {key: finding.get(key) for key in fields} == fields
    if finding["severity"] == "warning":
        assert finding["checkpoint"] == str(run.folder / "50.pt")
    assert run.stdout == train(fixture("train", FAULT=fault), None).stdout


# The twins of "tokens" and "factor" are that of "samples".
@pytest.mark.parametrize("fault", sorted(CAUSES.keys() - {"tokens", "factor"}))
def test_a_calm_twin_has_no_finding(train, fault):
    assert train(fixture("train", FAULT=fault, CALM=1, STEPS=70)).findings == []


def test_calm_attention_has_no_finding(train):
    assert train(fixture("pooling", CALM=1)).findings == []


@pytest.mark.parametrize("name", NOISY)
def test_a_noisy_healthy_run_has_no_warning_and_few_notes(train, name):
    findings = train(fixture("noisy", RUN=name)).findings
    assert {it["severity"] for it in findings} <= {"info"}
    assert len(findings) <= 4


def test_an_outsized_update_follows_a_gradient_that_the_script_changed(train):
    run = train(
        small("""
        opt = torch.optim.SGD(model.parameters(), lr=0.3)
        for step in range(70):
            opt.zero_grad()
            x, y = batch()
            F.mse_loss(model(x), y).backward()
            if step == 45:
                model[2].weight.grad *= 60
            opt.step()
        """)
    )
    [finding] = run.findings
    assert (finding["step"], finding["mechanism"], finding["module"]) == (45, "update", "2.weight")


def test_a_changed_setting_of_the_optimizer_is_named(train):
    run = train(
        small("""
        for step in range(84):
            opt.param_groups[0]["betas"] = (0.9 - step / 1000, 0.999)  # a schedule
            opt.param_groups[0]["weight_decay"] = 20.0 if step >= 66 else 0.01
            fit(*batch(128))
        """)
    )
    [finding] = spikes_of(run)
    assert (finding["cause"], finding["mechanism"]) == ("weights", "optimizer-setting")
    assert 'weight_decay" went from 0.01 to 20.0' in finding["message"]


def test_a_weight_decay_of_one_step_is_not_called_a_write(train):
    run = train(
        small("""
        opt = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(84):
            opt.param_groups[0]["weight_decay"] = 80.0 if step == 66 else 0.01
            fit(*batch(128))
        """)
    )
    [finding] = spikes_of(run)
    assert (finding["cause"], finding["mechanism"]) == ("weights", "optimizer-setting")
    assert "went from 0.01 to 80 on step 66, and back" in finding["message"]


def test_a_write_through_data_under_sgd_is_not_blamed_on_the_gradients(train):
    run = train(
        small("""
        opt = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
        start = [it.detach().clone() for it in model.parameters()]
        for step in range(100):
            if step == 90:
                for parameter, old in zip(model.parameters(), start):
                    parameter.data.copy_(old)
            fit(*batch(128))
        """)
    )
    [finding] = spikes_of(run)
    assert verdict(finding)[::2] == (90, "weights")
    assert "a write by the script" in finding["message"]
    assert "through .data" in finding["fix"]


def test_what_one_spike_did_to_the_weights_is_not_the_cause_of_the_next(train):
    run = train(
        small("""
        for step in range(125):
            x, y = batch()
            if step >= 80:
                y = torch.randn(32, 4) * (12 if step == 115 else 2) - 3 * y
            fit(x, y)
        """)
    )
    assert [(it["step"], it["cause"]) for it in spikes_of(run)] == [(80, "batch"), (115, "unknown")]


def test_a_resumed_run_names_the_checkpoint_that_it_came_from(train):
    run = train(
        small("""
        for step in range(90):
            if step == 20:
                torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "own.pt")
                os.renames("own.pt", "kept/start.pt")
            if step == 25:
                state = torch.load("kept/start.pt")
                model.load_state_dict(state["model"])
                opt.load_state_dict(state["opt"])
            if step == 70:
                opt.param_groups[0]["lr"] = 2.0
            fit(*batch())
        """)
    )
    [finding] = spikes_of(run)
    assert finding["checkpoint"] == str(run.folder / "kept" / "start.pt")


def test_a_spike_in_the_gradient_norm_alone_is_placed(train):
    run = train(
        small("""
        model[1] = nn.ReLU()
        for step in range(60):
            x, y = batch()
            x[7] *= 1000 if step == 45 else 1
            opt.zero_grad()
            F.mse_loss(torch.sin(model(x)), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            opt.step()
        """)
    )
    [finding] = run.findings
    assert finding["message"].startswith("The gradient norm jumped")
    assert (verdict(finding), finding["samples"]) == ((45, "info", "batch", None), [7])


def test_a_variance_that_cancels_is_placed_in_the_loss_code(train):
    run = train(
        small("""
        for step in range(60):
            x, y = batch()
            offset = 200.0 if step == 45 else 0.0
            got, wanted = model(x) + offset, y + offset
            squares = (got.square() + wanted.square()).bfloat16().float()  # cancels
            opt.zero_grad()
            (squares - 2 * got * wanted).abs().mean().backward()
            opt.step()
        """)
    )
    [finding] = spikes_of(run)
    assert (finding["cause"], finding["line"]) == ("precision", run.line_of("# cancels"))


def test_a_compiled_model_that_returns_its_loss_is_rerun(train):
    run = train("""
    from transformers import GPT2Config, GPT2LMHeadModel
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)
    opt = torch.optim.AdamW(model.parameters(), 2e-2)
    compiled = torch.compile(model, backend="eager")
    for step in range(80):
        tokens = (torch.randint(32, (16, 1)) + torch.arange(12)) % 32
        if step == 70:
            tokens[[2, 9]] = torch.randint(32, (2, 12))
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        opt.step()
        opt.zero_grad()
    """)
    [finding] = run.findings
    assert (verdict(finding), finding["samples"]) == ((70, "info", "batch", None), [2, 9])


JOB = """
    opt = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(70):
        x = torch.randn(32, 8)
        y = x[:, :3] + 0.3 * torch.randn(32, 3)
        {}
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        opt.step()
    tell(model)
"""


def test_one_ranks_bad_batch_is_printed_by_that_rank(train):
    script = workers("    model = DDP(model)" + JOB.format("y[5] += 200 * (step == 45) * rank"))
    run = train(script)
    first, second = (spikes_of(it) for it in ranks_of(run))
    assert [(verdict(it), it["samples"]) for it in second] == [((45, "info", "batch", None), [5])]
    assert [(it["step"], it["cause"]) for it in first] == [(45, "unknown")]
    assert "another rank" in first[0]["message"]
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


def test_a_sharded_model_is_explained_without_a_rerun(train):
    jump = "opt.param_groups[0]['lr'] = 1.0 if step >= 45 else 1e-2"
    run = train(workers("    shard(model)" + JOB.format(jump)))
    for record in ranks_of(run):
        [finding] = spikes_of(record)
        assert verdict(finding) == (46, "warning", "weights", "learning-rate")
        assert "sharded" in " ".join(finding["consequences"])
    assert run.stderr.count("warning at step 46") == 1
