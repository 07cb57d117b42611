"""Replicas are compared, after a recovery and now and then, with no false alarm."""

import pytest

from ranks import findings_of, ranks_of, workers

ADAM = "opt = torch.optim.AdamW(model.parameters())"

HEALTHY = {
    "accumulation under no_sync, with batch norm and max_norm": f"""
        model.first.up = nn.Sequential(nn.Linear(8, 13), nn.BatchNorm1d(13))
        model.table = nn.Embedding(9, 8, max_norm=0.5)
        model.register_forward_pre_hook(lambda m, a: a[0] + m.table(torch.randint(9, (4,))))
        model = DDP(model, broadcast_buffers=False); {ADAM}
        for step in range(8):
            for last in (False, True):
                with contextlib.nullcontext() if last else model.no_sync():
                    model(torch.randn(4, 8)).square().mean().backward()
            opt.step(); opt.zero_grad()
            with torch.no_grad(): model.module(torch.randn(4, 8))
    """,
    "gradients averaged by hand past the wrapper": f"""
        model = DDP(model); {ADAM}
        for step in range(8):
            model.module(torch.randn(4, 8)).square().mean().backward()
            for p in model.parameters(): dist.all_reduce(p.grad)
            opt.step(); opt.zero_grad()
    """,
    "local SGD by hand": f"""
        model = DDP(model); {ADAM}
        for _ in range(2):
            with model.no_sync(): fit(model, opt, range(24))
            for p in model.parameters(): dist.all_reduce(p.data); p.data /= 2
    """,
    "torch's local SGD": f"""
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        model = DDP(model); {ADAM}
        state = local.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=3)
        model.register_comm_hook(state, local.post_localSGD_hook)
        fit(model, opt, range(24))
    """,
    "a model for each rank": f"{ADAM}; fit(model, opt, range(8))",
    "tensor parallel": """
        from torch.distributed.tensor import init_device_mesh, parallel
        plan = {"first.up": parallel.ColwiseParallel(), "first.down": parallel.RowwiseParallel()}
        model.first.up, model.first.down = nn.Linear(8, 12), nn.Linear(12, 8)
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        fit(model, torch.optim.AdamW(model.parameters(), foreach=False), range(8))
    """,
    "a sharded optimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(model)
        opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        fit(model, opt, range(8))
        opt.consolidate_state_dict(0)
        state = [opt.state_dict() if rank == 0 else None]
        dist.broadcast_object_list(state)
        opt.load_state_dict(state[0])
        fit(model, opt, range(1))
    """,
    "uneven inputs": f"""
        model = DDP(model); {ADAM}
        for epoch in range(3):
            with model.join(): fit(model, opt, range(3 + 2 * ((rank + epoch) % 2)))
    """,
    "FSDP2 with a distributed checkpoint": f"""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        shard(model); {ADAM}
        fit(model, opt, range(3))
        dcp.save(dict(zip("mo", get_state_dict(model, opt))), checkpoint_id="saved")
        fit(model, opt, range(2))
        state = dict(zip("mo", get_state_dict(model, opt)))
        dcp.load(state, checkpoint_id="saved")
        set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"])
        fit(model, opt, range(2))
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_finding(train, name):
    run = train(workers(HEALTHY[name]), ["--on-fault", "exit"])
    assert findings_of(run) == []
    if name.startswith("FSDP2"):
        assert [rank.recoveries for rank in ranks_of(run)] == [[("saved", "same")]] * 2
    if name.startswith(("accumulation", "gradients", "a sharded")):
        told = ranks_of(run)[1].events("verification")
        assert [event["step"] for event in told if event["after"] == "routine"] == [0, 1, 3, 7]


@pytest.mark.parametrize(
    "aside",
    [
        "if rank == 0: own = Model(); fit(own, torch.optim.SGD(own.parameters()), range(3))",
        "if rank < 2: (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)",
        "with model.join(): fit(model, opt, range(1 + rank))",
    ],
    ids=["a model of rank 0's own", "a send", "uneven inputs"],
)
def test_ranks_stay_in_step_after_unequal_work(train, aside):
    body = f"""
        model = DDP(model); opt = torch.optim.SGD(model.parameters())
        fit(model, opt, range(2))
        {aside}
        for step in range(6):
            opt.zero_grad()
            model(torch.randn(4, 8), float((rank, step) != (1, 5))).square().mean().backward()
            if (rank, step) != (2, 1): opt.step()
    """
    run = train(workers(body, 3), ["--no-audits"])
    found = [(it["rank"], it["kind"], it.get("fromRank")) for it in findings_of(run)]
    assert sorted(found) == [
        (0, "from-another-rank", 1),
        (1, "invalid-operation", None),
        (2, "from-another-rank", 1),
        (2, "replica-drift", None),  # it alone skipped an update
    ]


def test_drift_is_still_found_once_fingerprints_have_thinned_out(train):
    body = f"""
        import tampering; tampering.compare_replicas_rarely(16 << rank)
        def before(step):
            if (rank, step) == (1, 10): model.module.head.bias.data += 0.5
        model = DDP(model); {ADAM}
        fit(model, opt, range(40), before=before)
    """
    (found,) = findings_of(train(workers(body), ["--no-audits"]))
    assert (found["module"], found["step"]) == ("head.bias", 32)


@pytest.mark.parametrize(("synced", "severity"), [("index == 0", "error"), ("False", "warning")])
def test_a_step_on_unaveraged_gradients_is_blamed_on_its_line(train, synced, severity):
    body = f"""
        model = DDP(model); {ADAM}
        for step in range(20):
            for index in range(2):
                with contextlib.nullcontext() if {synced} else model.no_sync():
                    model(torch.randn(4, 8)).square().mean().backward()  # unaveraged
            opt.step(); opt.zero_grad()
    """
    run = train(workers(body))
    (found,) = findings_of(run)
    assert (found["kind"], found["severity"], found["step"]) == ("replica-drift", severity, 0)
    assert found["line"] == run.line_of("# unaveraged")
    assert "no_sync" in found["message"]


def joining(transfer, with_optimizer=True, joiner=1):
    """One rank takes its state from rank 0 again, as a replica that rejoins does."""
    return f"""
        model = DDP(model); {ADAM}
        fit(model, opt, range(4))
        state = [model.state_dict(), opt.state_dict()]
        dist.broadcast_object_list(state)
        if rank == {joiner}:
            model.load_state_dict({{key: {transfer} for key, value in state[0].items()}})  # joins
            opt.load_state_dict(state[1]) if {with_optimizer} else opt.state.clear()
        fit(model, opt, range(3))
    """


def test_a_sound_transfer_is_verified(train):
    run = train(workers(joining("value")))
    assert findings_of(run) == []
    assert ranks_of(run)[1].recoveries == [("saved", "same"), ("replicas", "same")]


@pytest.mark.parametrize(("dtype", "joiner"), [("bfloat16", 1), ("float16", 0)])
def test_a_joiner_with_rounded_weights_is_recognised(train, dtype, joiner):
    run = train(workers(joining(f"value.to(torch.{dtype})", joiner=joiner)))
    (found,) = findings_of(run)
    assert (found["rank"], found["step"], found["line"]) == (joiner, 4, run.line_of("# joins"))
    assert f"rounded to {dtype}, while rank {1 - joiner}" in " ".join(
        [found["message"], *found["consequences"]]
    )
    assert (found["module"], len(found["otherModules"])) == ("first.up.weight", 9)
    told = ranks_of(run)[joiner].events("verification")[-1]
    assert (told["outcome"], told["rounded"], told["finding"]) == ("differs", dtype, found["id"])


def test_a_resume_that_only_rank_0_makes_is_found(train):
    body = f"""
        {ADAM}; fit(model, opt, range(2)); saved = opt.state_dict()
        model = DDP(model); {ADAM}
        if rank == 0: opt.load_state_dict(saved)
        fit(model, opt, range(3))
    """
    (found,) = findings_of(train(workers(body)))
    assert "rank 1 has no optimizer state" in found["message"]


def test_a_joiner_without_optimizer_state_is_found(train):
    (found,) = findings_of(train(workers(joining("value", with_optimizer=False))))
    assert (found["kind"], found["rank"]) == ("replica-drift", 1)
