"""Many ranks in one run: which processes are watched, and where a NaN began."""

import pytest

from ranks import findings_of, ranks_of, records_of, workers
from sharded import assert_one_origin, job

DDP = "model = DDP(model)"
FSDP = "shard(model)"
FSDP_BF16 = """from torch.distributed.fsdp import MixedPrecisionPolicy as Policy; \
shard(model, mp_policy=Policy(torch.bfloat16, torch.float32))"""


def failing(wrap, rank=1, step=3):
    return f"""
        {wrap}
        opt = torch.optim.AdamW(model.parameters())
        fit(model, opt, range(6), gain=lambda step: float((rank, step) != ({rank}, {step})))
        tell(model)
    """


def assert_began_on(ranks, origin, line):
    (found,) = ranks[origin].findings
    assert (found["kind"], found["step"], found["rank"]) == ("invalid-operation", 3, origin)
    assert (found["module"], found["op"], found["line"]) == ("second", "div", line)
    for other in ranks[:origin] + ranks[origin + 1 :]:
        (echo,) = other.findings
        assert (echo["kind"], echo["fromRank"]) == ("from-another-rank", origin)
        assert echo["fromFinding"] == {"process": ranks[origin].start["process"], "id": found["id"]}


def test_forked_workers_are_watched_and_their_helpers_are_not(train):
    assert_workers_are_watched(train, "fork")


def assert_workers_are_watched(train, method):
    body = """
        if rank == 0:
            assert len(list(torch.utils.data.DataLoader(
                range(4), num_workers=1, multiprocessing_context="fork"))) == 4
            helper = mp.get_context("fork").Process(target=lambda: model(torch.ones(1, 8)))
            helper.start(); helper.join()
        model = DDP(model)
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1), range(3))
    """
    run = train(workers(body, method=method))
    (parent,) = [record for record in records_of(run.run_dir) if "parent" not in record.start]
    ranks = ranks_of(run)
    assert [(r.start["rank"], r.start["worldSize"]) for r in ranks] == [(0, 2), (1, 2)]
    for rank in ranks:
        assert rank.start["parent"] == parent.start["process"]
        assert [event["step"] for event in rank.events("step")] == [0, 1, 2]
        assert rank.events("end")[0]["exitCode"] == 0
    assert parent.events("gap") == []
    assert {path.suffix for path in run.run_dir.iterdir()} == {".jsonl"}


def test_workers_with_no_process_group_are_numbered_in_order(train):
    run = train("""
        import multiprocessing
        model = nn.Linear(2, 2).share_memory()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        def work(fails):
            opt.zero_grad(); model(torch.ones(2)).sum().backward(); opt.step()
            assert not fails, "as planned"
        for fails in (False, True):
            worker = torch.multiprocessing.Process(target=work, args=(fails,))
            worker.start(); worker.join()
    """)
    ends = [(rank.start["rank"], rank.events("end")[0]) for rank in ranks_of(run)]
    assert [(rank, end["steps"], end["exitCode"]) for rank, end in ends] == [(0, 1, 0), (1, 1, 1)]
    assert "as planned" in ends[1][1]["error"]


@pytest.mark.parametrize("wrap", [DDP, FSDP, FSDP_BF16], ids=["ddp", "fsdp2", "fsdp2-bf16"])
def test_a_nan_is_traced_to_its_rank_and_training_is_unchanged(train, wrap):
    run = train(workers(failing(wrap), 3), ["--no-audits"])
    assert_began_on(ranks_of(run), 1, run.line_of("# origin"))
    assert run.stderr.count("error at step") == 1


@pytest.mark.parametrize("wrap", [DDP, FSDP], ids=["ddp", "fsdp2"])
def test_a_replay_leaves_no_trace_on_any_rank(train, wrap):
    script = workers(f"""
        {wrap}
        opt = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            gain = float((rank, step) != (1, 3))
            loss = model(F.dropout(torch.randn(4, 8)), gain).square().mean()
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        assert all(getattr(p, "_local_tensor", p).isfinite().all() for p in model.parameters())
        tell(model)
    """)
    run = train(script)
    assert [(found["rank"], found["module"]) for found in findings_of(run)] == [(1, "second")]
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.fsdp2
def test_a_skip_for_another_ranks_shard_is_a_skip_on_every_rank(train, fused):
    script = workers(f"""
        opt = torch.optim.AdamW(shard(model).parameters(), fused={fused})
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(4):
            opt.zero_grad()
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
            if (rank, step) == (1, 2):
                model.head.bias.grad.to_local().fill_(torch.inf)
            scaler.step(opt)
            scaler.update()
        assert scaler.get_scale() == 2
        tell(model)
    """)
    run = train(script)
    for record in ranks_of(run):
        assert [it["step"] for it in record.events("step") if it.get("skipped")] == [2]
    assert findings_of(run) == []
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


def test_a_sharded_model_that_cannot_be_replayed_gets_its_block(train):
    wrap = f"import tampering; rank or tampering.join_no_replay(); {FSDP}"
    first, second = ranks_of(train(workers(failing(wrap), timeout=16), ["--no-audits"]))
    (found,), (echo,) = second.findings, first.findings
    assert (found["kind"], found["step"], found["module"]) == ("non-finite", 3, "second")
    assert echo["fromRank"] == 1


def test_a_tensor_parallel_fault_is_one_finding_on_the_rank_where_it_began(train):
    run = train(job("run(tensor_parallel(Net(), mesh_of(2)), 'backward', 1, replica=0)"))
    assert_one_origin(run, "backward", 1)


def test_a_gradient_that_no_replay_spoils_is_seen_before_the_all_reduce(train):
    body = """
        spoil = [False]
        model.first.up.bias.register_hook(lambda g: g * torch.nan if spoil[0] else g)
        model = DDP(model)
        def before(step): spoil[0] = (rank, step) == (0, 2)
        fit(model, torch.optim.AdamW(model.parameters()), range(4), before=before)
    """
    first, second = ranks_of(train(workers(body)))
    (found,), (echo,) = first.findings, second.findings
    assert (found["step"], found["module"]) == (2, "first.up.bias")
    assert "before the all-reduce" in found["message"]
    assert echo["fromRank"] == 0


def test_a_pipeline_stage_is_blamed_for_the_nan_that_it_sends_on(train):
    body = """
        stage = model.second if rank == 0 else model.head
        opt = torch.optim.AdamW(stage.parameters())
        for step in range(5):
            opt.zero_grad()
            passed = torch.empty(4, 8)
            if rank == 0:
                out = stage(torch.randn(4, 8), float(step != 3))
                dist.send(out.detach(), 1); dist.recv(passed, 1)
                out.backward(passed)
            else:
                dist.recv(passed, 0)
                stage(passed.requires_grad_()).square().mean().backward()
                dist.send(passed.grad, 0)
            opt.step()
    """
    run = train(workers(body))
    assert_began_on(ranks_of(run), 0, run.line_of("# origin"))


def test_shards_say_which_ranks_make_up_the_gradient_norm(train):
    body = """
        shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        fit(model, optimizer, range(1))
        norm = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]).norm()
        if rank == 0: print(norm.item(), flush=True)
        for is_touched in (False, True):
            model(torch.ones(4, 8)).sum().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.001).full_tensor()
            if rank == 0: print(norm.item(), flush=True)
            for p in model.parameters() if is_touched else (): p.grad.mul_(2)
            optimizer.step()
    """
    run = train(workers(body))
    ranks = ranks_of(run)
    assert [rank.events("layout")[0]["shards"] for rank in ranks] == [{"first": 0, "count": 2}] * 2
    whole, *unclipped = map(float, run.stdout.split())
    plain, clipped, touched = zip(*(rank.events("step") for rank in ranks), strict=True)
    assert sum(it["gradNorm"] ** 2 for it in plain) ** 0.5 == pytest.approx(whole, rel=1e-5)
    for steps, norm in zip((clipped, touched), unclipped, strict=True):
        assert [it["unclippedGradNorm"] for it in steps] == [norm] * 2
    # The clip's norm spares the pass over the shards, unless the gradients change after it.
    assert not any("gradNorm" in it for it in clipped)
    assert sum(it["gradNorm"] ** 2 for it in touched) ** 0.5 == pytest.approx(0.002, rel=1e-3)


@pytest.mark.fsdp2
def test_a_partly_clipped_model_keeps_the_global_norm_apart_from_its_shards(train):
    body = """
        shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(2):
            model(torch.ones(4, 8)).sum().backward()
            norm = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]).norm()
            part = nn.utils.clip_grad_norm_(model.head.parameters(), 0.001).full_tensor()
            if rank == 0: print(norm.item(), part.item(), flush=True)
            optimizer.step()
    """
    run = train(workers(body))
    steps = zip(*(rank.events("step") for rank in ranks_of(run)), strict=True)
    for events, line in zip(steps, run.stdout.splitlines(), strict=True):
        whole, part = map(float, line.split())
        assert [it["unclippedGradNorm"] for it in events] == [part] * 2
        rest = sum(it["leftOutGradNorm"] ** 2 for it in events)
        assert (part**2 + rest) ** 0.5 == pytest.approx(whole, rel=1e-5)


@pytest.mark.fsdp2
def test_a_spike_in_the_shards_that_no_clip_covers_is_found(train):
    body = """
        shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        clipped = list(model.head.parameters())
        for step in range(60):
            model(1 + torch.randn(4, 8) / 100).sum().backward()
            for p in model.parameters() if step == 50 else ():
                p.grad.mul_(1 if any(p is it for it in clipped) else 1000)
            nn.utils.clip_grad_norm_(clipped, 0.001)
            optimizer.step()
            optimizer.zero_grad()
    """
    found = [it for rank in ranks_of(train(workers(body))) for it in rank.findings]
    assert {it["step"] for it in found if it["kind"] == "loss-spike"} == {50}


def test_on_fault_exit_ends_every_worker_and_their_parent(train):
    run = train(workers(failing(DDP)), ["--on-fault", "exit"], exit_code=3)
    assert run.stdout == ""
