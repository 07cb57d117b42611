"""A rank that only receives a NaN is not blamed, even where the probe misses the collective.

A process group's own methods bypass torch's function modes, as C++ code does, and as most of
`torch.distributed` does in older releases.
"""

import textwrap

import pytest

from ranks import findings_of, workers

JOB = """
group = dist.group.WORLD

def gathered(x, make=torch.zeros_like):
    parts = [make(x) for _ in range(2)]
    group.allgather([parts], [x.detach()]).wait()
    return parts

def summed(x):
    group.allreduce([x.detach()]).wait()
    return x

class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, make):
        return tuple(gathered(x, make))

    @staticmethod
    def backward(ctx, *gradients):
        return summed(torch.stack(gradients))[rank], None

model, head = DDP(model), DDP(nn.Linear(3, 3))
opt = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=1e-2)
buffer = torch.zeros(2, 4, 3)
for step in range(3):
    gain = 0.0 if (step, rank) == (2, {faulty}) else 1.0
    opt.zero_grad()
{loss}
{update}
"""
UPDATE = "loss.backward()\nopt.step()"
FAILS = "features = model(torch.randn(4, 8), gain)\n"
PASSES = "features = model(torch.randn(4, 8))\n"
BOTH = "torch.cat(Gather.apply({}, torch.zeros_like))"

# Each loss fails on one rank, in the model or else on the line that is marked.
LOSSES = {
    "a collective that is seen": FAILS
    + """
parts = [torch.zeros_like(features) for _ in range(2)]
dist.all_gather(parts, features)
loss = (features * parts[1 - rank]).mean()""",
    "copied": FAILS + "loss = torch.cat([features, gathered(features)[1 - rank]]).mean()",
    "multiplied": FAILS + "loss = (gathered(features)[1 - rank] @ features.T).mean()",
    "uninitialized": FAILS
    + "loss = (gathered(features, torch.empty_like)[1 - rank] * features).mean()",
    "a lasting buffer": FAILS
    + """
group.allgather([list(buffer)], [features.detach()]).wait()
loss = (buffer[1 - rank] * features).mean()""",
    "a buffer of which a part is replaced": FAILS
    + """
both = torch.zeros(2, 4, 3)
dist.all_gather(list(both), features.detach())
both[rank].copy_(features)
loss = both.square().mean()""",
    "a sum in place": FAILS + "loss = (features - summed(features.sum(0))).square().mean()",
    "the model's output in place": FAILS + "loss = summed(features).square().mean()",
    "the loss in place": FAILS + "loss = summed(features.square().mean())",
    "a custom function": FAILS + f"loss = {BOTH.format('features')}.square().mean()",
    "a custom function with uninitialized results": FAILS
    + "loss = torch.cat(Gather.apply(features, torch.empty_like)).square().mean()",
    "only without a gradient": FAILS
    + "loss = (head(torch.randn(4, 3)) * sum(gathered(features))).mean()",
    "into a second model": FAILS + f"loss = head({BOTH.format('features')}).square().mean()",
    "from a lasting buffer into a second model": FAILS
    + """
group.allgather([list(buffer)], [features.detach()]).wait()
loss = head(buffer).square().mean() + features.mean()""",
    "by way of a queue": FAILS
    + """
with torch.no_grad():
    parts = [torch.ones_like(features) for _ in range(2)]
    dist.all_gather(parts, features)
    buffer[:] = torch.stack(parts)
loss = (features * buffer.clone()).mean()""",
    "as a Python number": FAILS
    + """
total = features.detach().square().mean()
dist.all_reduce(total)
loss = features.square().mean() / total.item()""",
    "in a pickle": FAILS
    + """
parts = [None, None]
dist.all_gather_object(parts, features.detach())
loss = (features * torch.stack(parts)).mean()""",
    "from a batch": f"""
features = model(torch.randn(4, 8) if gain else torch.full((4, 8), torch.nan))
loss = {BOTH.format("features")}.square().mean()""",
    "from the loss code": PASSES
    + f"""
scaled = features / gain  # fault
loss = {BOTH.format("scaled")}.square().mean()""",
    "as -inf, which a mask also holds": PASSES
    + f"""
logs = (features.square() * gain).log()  # fault
loss = {BOTH.format("logs")}.mean()""",
    "as -inf, by a collective that is seen": PASSES
    + """
total = (features.square() * gain).log().sum(0).detach()  # fault
dist.all_reduce(total)
loss = (features * total).sum()""",
    "in a custom backward": PASSES
    + f"""
both = {BOTH.format("features")}
loss = (both.square() * gain).sqrt().mean()  # fault""",
    "in torch's own differentiable collective": PASSES
    + """
from torch.distributed.nn.functional import all_reduce
total = all_reduce(features)
loss = (total.square() * gain).sqrt().mean()  # fault""",
    "in a gradient hook": PASSES
    + """
doubled = features * 2
doubled.register_hook(lambda gradient: summed(gradient.clone()))
loss = (doubled.square() * gain).sqrt().mean()  # fault""",
    "inside an operation on a DTensor": PASSES
    + """
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
scaled = features.square() / gain  # fault
split = DTensor.from_local(scaled, DeviceMesh.from_group(group, "cpu"), [Shard(1)])
loss = split.softmax(1).to_local()[:, 0].mean()""",
}


def job(loss, faulty=1, update=UPDATE):
    loss, update = (textwrap.indent(it, "    ") for it in (loss, update))
    return workers(JOB.format(loss=loss, faulty=faulty, update=update))


def origins_of(run):
    return [it for it in findings_of(run) if it["kind"] != "from-another-rank"]


def place_of(run, loss):
    return run.line_of("# fault" if "# fault" in loss else "# origin")


@pytest.mark.parametrize("name", LOSSES)
def test_one_finding_on_the_rank_where_it_began(train, name):
    run = train(job(LOSSES[name]), ["--no-audits"])
    found = [(it["rank"], it["step"], it["line"]) for it in origins_of(run)]
    assert found == [(1, 2, place_of(run, LOSSES[name]))], run.stderr


@pytest.mark.parametrize("name", ["multiplied", "uninitialized", "a lasting buffer"])
def test_a_batch_that_the_script_drops(train, name):
    run = train(job(LOSSES[name], 0, f"if not loss.isfinite(): continue\n{UPDATE}"))
    found = [(it["rank"], it["step"], it["line"]) for it in origins_of(run)]
    assert found == [(0, 2, place_of(run, LOSSES[name]))], run.stderr


def test_an_update_that_the_script_skips(train):
    loss = LOSSES["in a custom backward"]
    skip = "if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite(): opt.step()"
    run = train(job(loss, update=f"loss.backward()\n{skip}"))
    found = [(it["rank"], it["step"], it["line"]) for it in origins_of(run)]
    assert found == [(1, 2, place_of(run, loss))], run.stderr


def test_another_cause_on_the_same_step_keeps_its_finding(train):
    loss = "loss = F.mse_loss(features, target)  # fault"
    target = "target = torch.full((4, 3), torch.nan if (step, rank) == (2, 0) else 0.0)\n"
    run = train(job(target + FAILS + loss))
    found = sorted((it["rank"], it["line"]) for it in origins_of(run))
    assert found == [(0, run.line_of("# fault")), (1, run.line_of("# origin"))], run.stderr


def test_a_second_cause_that_may_have_been_received_is_kept(train):
    loss = """
scaled = features * 1
with torch._C.DisableTorchFunction():
    scaled.data[0, 0] = torch.nan if (step, rank) == (2, 0) else 0
loss = scaled.square().mean()"""
    run = train(job(FAILS + loss))
    (echo,) = [it for it in findings_of(run) if it["rank"] == 0]
    assert echo["fromRank"] == 1
    assert "square operation in the loss code holds NaN" in echo["ownMessage"]


def test_a_bad_batch_before_the_collective_keeps_its_finding(train):
    batch = "torch.full((4, 8), torch.nan if (step, rank) == (2, 0) else 1.0)"
    loss = f"loss = {BOTH.format(f'model({batch}, gain)')}.square().mean()"
    run = train(job(loss))
    found = sorted((it["rank"], it["kind"]) for it in origins_of(run))
    assert found == [(0, "non-finite-input"), (1, "invalid-operation")], run.stderr


@pytest.mark.parametrize("wrap", ["DDP", "shard"], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("leave", ["sys.exit(1)", "raise FloatingPointError", "break"])
def test_ranks_that_quit_together_wait_for_the_one_that_failed(train, wrap, leave):
    """The launcher ends every rank as soon as one has exited with an error."""
    body = f"""
        import sys
        def slow(*_):
            sum(range(rank * 10**7))
        model.first.register_forward_hook(slow)
        model = {wrap}(model)
        opt = torch.optim.SGD(model.parameters(), lr=1e-2)
        for step in range(3):
            loss = model(torch.randn(4, 8), 0.0 if (step, rank) == (2, 1) else 1.0).square().mean()
            total = loss.detach().clone()
            dist.all_reduce(total)
            if not total.isfinite():
                {leave}
            loss.backward()
            opt.step()
    """
    run = train(workers(body), ["--no-audits"], exit_code=int(leave != "break"))
    found = [(it["rank"], it["step"], it["line"]) for it in origins_of(run)]
    assert found == [(1, 2, run.line_of("# origin"))], run.stderr


def test_a_custom_backward_that_fails_by_itself_is_the_origin(train):
    loss = """
class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient / gain)
loss = Scale.apply(features).square().mean()  # fault"""
    run = train(job(PASSES + loss))
    assert [(it["rank"], it["step"]) for it in origins_of(run)] == [(1, 2)], run.stderr
    assert [it["fromRank"] for it in findings_of(run) if it["rank"] == 0] == [1]
