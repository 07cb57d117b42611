"""A bad gradient that reaches only some ranks' shards gets its line at the next update."""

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
