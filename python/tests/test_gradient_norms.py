"""The gradient norms that a step records, however the script clips."""

import ast

import pytest

from origins import script
from ranks import ranks_of, workers
from test_loops import BACKWARD, CLIP

CLIPPINGS = {
    "in two halves": """
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)
    """,
    "each part by one norm": """
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        for part in model.children(): nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, norm)
    """,
    "each part by its own": """
        norms = [nn.utils.clip_grad_norm_(part.parameters(), 0.01) for part in model.children()]
        norm = torch.stack(norms).norm()
    """,
    "twice": f"\n        norm = {CLIP}; {CLIP}\n    ",
}


@pytest.mark.parametrize("name", CLIPPINGS)
def test_the_norm_before_clipping_is_the_scripts(train, name):
    loop = f"        {BACKWARD}{CLIPPINGS[name]}    print(norm.item()); opt.step()"
    run = train(script(loop=loop))
    norms = [it["unclippedGradNorm"] for it in run.events("step")]
    assert norms == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)
    assert min(norms) > 0.1


def test_both_norms_of_a_partly_clipped_model_include_the_rest(train):
    norm = "nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()"
    # Gradients that are read between the clip and the update would all be measured anew.
    loop = f"""
        {BACKWARD}
        before = {norm}
        part = nn.utils.clip_grad_norm_(list(model.parameters())[:2], 0.01)
        opt.step()
        print(before, {norm}, part.item())
    """
    run = train(script(loop=loop), ["--no-audits"])
    for event, line in zip(run.events("step"), run.stdout.splitlines(), strict=True):
        before, after, part = map(float, line.split())
        assert event["unclippedGradNorm"] == pytest.approx(before, rel=1e-4)
        assert event["gradNorm"] == pytest.approx(after, rel=1e-4)
        assert 0.01 < part < before


@pytest.mark.parametrize(
    ("clipped", "whole"),
    [
        ("weights[1:] + [other]", "weights + [other]"),
        ("[other]", "weights + [other]"),
        ("copies", "weights"),
    ],
)
def test_a_clip_of_weights_outside_the_optimizer_hides_none_of_its_own(train, clipped, whole):
    loop = f"""
        {BACKWARD}
        weights, other = list(model.parameters()), nn.Parameter(torch.ones(2))
        copies = [nn.Parameter(it.detach().clone()) for it in weights]
        other.grad = torch.ones(2)
        for copy, weight in zip(copies, weights): copy.grad = weight.grad.clone()
        print(nn.utils.get_total_norm([it.grad for it in {whole}]).item())
        nn.utils.clip_grad_norm_({clipped}, 0.01)
        opt.step()
    """
    run = train(script(loop=loop), ["--no-audits"])
    norms = [it["unclippedGradNorm"] for it in run.events("step")]
    assert norms == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)


@pytest.mark.parametrize(
    ("setup", "arguments"),
    [
        ("pass", "weights + weights[:2], 0.01"),
        ("opt.param_groups[0]['params'] += weights[:2]", "weights + weights[:2], 0.01"),
        ("opt.param_groups[0]['params'] += weights[:2]", "weights, 0.01"),
        ("pass", "weights, 0.01, norm_type='inf'"),
    ],
)
def test_both_norms_are_l2_and_count_each_weight_once(train, setup, arguments):
    norm = "nn.utils.get_total_norm([p.grad for p in weights]).item()"
    loop = f"""
        {BACKWARD}
        before = {norm}
        nn.utils.clip_grad_norm_({arguments})
        opt.step()
        print(before, {norm})
    """
    setup = f"weights = list(model.parameters()); {setup}"
    run = train(script(loop=loop, setup=setup), ["--no-audits"])
    norms = [it[key] for it in run.events("step") for key in ("unclippedGradNorm", "gradNorm")]
    assert norms == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)


SHARDINGS = {
    "fsdp2": f"model = shard(model); clip = lambda: {CLIP}.full_tensor()",
    "fsdp1": "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP; "
    "model = FSDP(model, device_id=torch.device('cpu')); "
    "clip = lambda: model.clip_grad_norm_(0.01)",
    "ddp": f"model = DDP(model); clip = lambda: {CLIP}",
}


@pytest.mark.parametrize("name", SHARDINGS)
def test_all_ranks_record_the_whole_norm_and_the_scripts_skip(train, name):
    body = f"""
        {SHARDINGS[name]}
        opt, norms = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(5):
            model(torch.randn(4, 8), float((step, rank) != (3, 1))).square().mean().backward()
            if (norm := clip()).isfinite():
                opt.step()
                norms.append(norm.item())
            opt.zero_grad()
        if rank == 0: print(norms)
    """
    run = train(workers(body))
    records = ranks_of(run)
    for record in records:
        steps = record.events("step")
        assert [it["step"] for it in steps if it.get("skipped")] == [3]
        norms = [it["unclippedGradNorm"] for it in steps if not it.get("skipped")]
        assert norms == pytest.approx(ast.literal_eval(run.stdout), rel=1e-4)
    assert [it["step"] for it in records[1].findings] == [3]


@pytest.mark.fsdp2
def test_a_skip_after_an_unreduced_norm_is_counted(train):
    """Before torch 2.10, `clip_grad_norm_` itself returns such a norm."""
    body = """
        from torch.distributed.tensor import DTensor, Partial
        weights = list(shard(model).parameters())
        opt = torch.optim.SGD(weights, lr=0.1)
        for step in range(5):
            model(torch.randn(4, 8), float(step != 3)).square().mean().backward()
            own = sum(it.grad.to_local().abs().sum() for it in weights)
            norm = DTensor.from_local(own, weights[0].device_mesh, [Partial()])
            nn.utils.clip_grads_with_norm_(weights, 0.01, norm)
            if norm.full_tensor().isfinite():
                opt.step()
            opt.zero_grad()
    """
    for record in ranks_of(train(workers(body))):
        steps = record.events("step")
        assert [it.get("skipped", False) for it in steps] == [False, False, False, True, False]
        assert not any("unclippedGradNorm" in it for it in steps)


@pytest.mark.fsdp2
def test_a_sharded_clip_that_repeats_a_weight_gives_no_unclipped_norm(train):
    body = """
        model = shard(model)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            model(torch.randn(4, 8), float(step != 3)).square().mean().backward()
            norm = nn.utils.clip_grad_norm_([*model.parameters(), next(model.parameters())], 0.01)
            if norm.full_tensor().isfinite():
                opt.step()
            opt.zero_grad()
    """
    for record in ranks_of(train(workers(body))):
        steps = record.events("step")
        assert [it["step"] for it in steps if it.get("skipped")] == [3]
        assert [it["step"] for it in steps if "unclippedGradNorm" in it] == [3]


AFTER_CLIPPING = {
    "nothing": "norm.item()",
    "noise": "for p in model.parameters(): p.grad.data.add_(0.5)",
    "a new gradient": "model.head.bias.grad = torch.ones(3)",
    "another backward pass": "again.backward()",
}


@pytest.mark.parametrize("name", AFTER_CLIPPING)
def test_the_norm_is_that_which_the_optimizer_gets(train, name):
    setup = """
        class Printing(torch.optim.SGD):
            def step(self):
                print(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
        opt = Printing(model.parameters())
    """
    loop = f"again = model(x).sum()\n{BACKWARD}norm = {CLIP}\n{AFTER_CLIPPING[name]}\nopt.step()"
    run = train(script(loop=loop, setup=setup))
    norms = [it["gradNorm"] for it in run.events("step")]
    assert norms == pytest.approx(list(map(float, run.stdout.split())), rel=1e-4)
