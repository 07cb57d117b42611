"""A bad gradient that reaches only some ranks' shards gets its line, with an update or a skip."""

import pytest

from ranks import findings_of
from sharded import job

FIRST_ROW = """
class FirstRow(Net):
    \"\"\"Its fault reaches one row of one weight, which is in the first rank's shard.\"\"\"

    def __init__(self, is_reused):
        super().__init__()
        self.table, self.is_reused = nn.Embedding(8, 4), is_reused

    def forward(self, tokens, fault, step):
        row = self.table(torch.tensor([0 if self.is_reused or step == 3 else 1]))
        return super().forward(tokens) + (row.square().sum() * (not fault)).sqrt()  # row

def run_all(model, at_rank, replica, steps=6, clipped=(), parts=()):
    torch.manual_seed(replica)
    optimizers = [torch.optim.SGD(it.parameters(), 1e-3, foreach=False) for it in parts or [model]]
    for step in range(steps):
        fault = (rank, step) == (at_rank, 3)
        model(torch.randint(21, (2, 4)), fault, step).square().mean().backward()
        if clipped:
            nn.utils.clip_grad_norm_(clipped, 1.0)
        for opt in optimizers:
            opt.step()
        model.zero_grad()
    tell(model)
"""


@pytest.mark.parametrize(
    ("model", "count", "origin"),
    [
        ("fsdp2(FirstRow(True))", 2, 1),
        ("fsdp2(FirstRow(True))", 3, 0),
        ("fsdp2(FirstRow(False))", 3, 2),  # No later step fails.
        ("fsdp1(FirstRow(True))", 2, 0),  # The row is at the end of the flat parameter.
    ],
)
def test_a_bad_gradient_that_reaches_one_shard_gets_its_line(train, model, count, origin):
    script = job(f"{FIRST_ROW}\nrun_all({model}, {origin}, rank)", count, timeout=40)
    run = train(script, ["--no-audits"])
    findings = findings_of(run)
    own = [it for it in findings if "fromRank" not in it]
    places = [(it["step"], it["rank"], it["phase"], it["module"], it["line"]) for it in own]
    assert places == [(3, origin, "backward", "", run.line_of("# row"))], run.stderr
    assert {it["fromRank"] for it in findings if it not in own} <= {origin}
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


@pytest.mark.parametrize(
    ("spread", "clipped", "parts", "origin"),
    [
        ("fsdp2", "model.layers", "()", 1),
        ("fsdp2", "model.layers", "(model.table, model.layers)", 1),
        ("fsdp1", "model", "()", 0),  # torch's function takes the norm of this rank's shards.
    ],
)
def test_a_clip_that_misses_that_shard_keeps_the_line(train, spread, clipped, parts, origin):
    setup = f"model = {spread}(FirstRow(False)); clipped = list({clipped}.parameters())"
    body = f"{FIRST_ROW}\n{setup}\nrun_all(model, {origin}, rank, clipped=clipped, parts={parts})"
    run = train(job(body, timeout=40), ["--no-audits"])
    own = [it for it in findings_of(run) if "fromRank" not in it]
    places = [(it["step"], it["rank"], it["phase"], it["line"]) for it in own]
    assert places == [(3, origin, "backward", run.line_of("# row"))], run.stderr


@pytest.mark.parametrize("ending", ["steps=4", "rank and tampering.hear_of_no_revisit() or 6"])
def test_the_rank_whose_shard_alone_gets_a_bad_gradient_is_not_called_the_origin(train, ending):
    body = f"import tampering\n{FIRST_ROW}\nrun_all(fsdp2(FirstRow(True)), 1, rank, {ending})"
    first, *echoes = findings_of(train(job(body, timeout=16), ["--no-audits"]))
    reason = "rank 1 has already made the update. It may have begun on another rank."
    assert reason in first["message"]
    assert all(it["message"].startswith("It was first seen on rank 0, at step 3.") for it in echoes)


GUARDED = """
class LargeInput(Net):
    \"\"\"Only the gradient of one rank's part of one weight overflows.\"\"\"

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(4, 8, bias=False)
        nn.init.zeros_(self.wide.weight)

    def forward(self, tokens, fault, step):
        hidden = self.wide(torch.full((2, 4), 1e30 if step == 3 else 0.0))  # wide
        return super().forward(tokens) + (hidden * (1e30 if fault else 0.0)).sum()

def run_guarded(model, at_rank, left_out=()):
    torch.manual_seed(0)
    opt = torch.optim.SGD(model.parameters(), 1e-3, foreach=False)
    for step in range(8):
        fault = (rank, step) == (at_rank, 3)
        model(torch.randint(21, (2, 4)), fault, step).mean().backward()
        shards = [getattr(it.grad, "_local_tensor", it.grad) for it in model.parameters()]
        bad = torch.tensor(sum(not it.isfinite().all() for it in shards))
        dist.all_reduce(bad)
        if not (bad or step in left_out):
            opt.step()
        opt.zero_grad()
    tell(model)
"""
SPLIT_WEIGHT = "parallelize_module(LargeInput(), mesh_of(2), {'wide': ColwiseParallel()})"


@pytest.mark.parametrize(
    ("model", "marker"),
    [
        ("fsdp2(FirstRow(False))", "# row"),  # Only the other rank sees the bad gradient.
        ("tensor_parallel(FirstRow(False), mesh_of(2))", "# row"),
        (f"tensor_parallel({SPLIT_WEIGHT}, mesh_of(2))", "# wide"),
    ],
)
def test_a_skip_without_a_clip_gets_the_line(train, model, marker):
    script = job(f"{FIRST_ROW}\n{GUARDED}\nrun_guarded({model}, 1)", timeout=40)
    run = train(script, ["--no-audits"])
    own = [it for it in findings_of(run) if "fromRank" not in it]
    places = [(it["step"], it["rank"], it["phase"], it["line"]) for it in own]
    assert places == [(3, 1, "backward", run.line_of(marker))], run.stderr
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


def test_such_a_skip_is_reported_without_a_replay(train):
    body = f"import tampering; tampering.join_no_replay()\n{FIRST_ROW}\n{GUARDED}"
    run = train(job(f"{body}\nrun_guarded(fsdp2(FirstRow(False)), 1)", timeout=16), ["--no-audits"])
    (found,) = findings_of(run)
    assert (found["kind"], found["step"]) == ("non-finite", 3)
    assert "It may have begun on another rank." in found["message"]


def test_finite_steps_that_the_script_leaves_out_are_not_replayed(train):
    body = f"""{FIRST_ROW}\n{GUARDED}
import tampering; replays = tampering.slow_down_replays(0)
run_guarded(fsdp2(FirstRow(False)), None, left_out=(2, 5, 6))
assert not replays
"""
    run = train(job(body), ["--no-audits"])
    assert (run.exit_code, findings_of(run)) == (0, []), run.stderr
