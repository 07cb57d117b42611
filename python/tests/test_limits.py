"""The probe keeps little, keeps to its time, and says which steps it could not watch."""

import pytest

from origins import BAD_STEP, LOG_OF_ZERO, script
from ranks import ranks_of, workers
from ulpscope.checkpoints.counters import parts_of, stated_step

MICRO_BATCHES = """
    import dataclasses, weakref
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x[:4])

    alive = weakref.WeakValueDictionary()
    model = Model(4, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(32):
        batch = Batch(torch.zeros(1 << 20, 4))
        alive[index] = batch.x
        model(batch).sum().backward()
        assert len(alive) <= 3, len(alive)
    opt.step()
"""


def test_large_batches_inside_objects_are_not_kept(train):
    assert train(MICRO_BATCHES).findings == []


def test_a_replayed_batch_is_freed_without_the_garbage_collector(train):
    loop = """
        batch = torch.randn(1 << 22, 4)
        alive[step] = batch
        scaler.scale(model(types.SimpleNamespace(x=batch)).mean()).backward()
        scaler.step(opt)
        scaler.update()
        assert len(alive) == 1, list(alive)
    """
    setup = """
        import gc, types, weakref
        gc.disable()
        alive, scaler = weakref.WeakValueDictionary(), torch.amp.GradScaler("cpu", init_scale=4.0)
    """
    source = script(LOG_OF_ZERO, loop=loop, setup=setup).replace("stem(x)", "stem(x.x[:16])")
    assert train(source, ["--no-audits"]).findings[0]["kind"] == "invalid-operation"


def test_replays_of_many_micro_batches_end_on_time(train):
    setup = "import tampering; replays = tampering.slow_down_replays(0.6)"
    loop = """
        for _ in range(32):
            F.cross_entropy(model(x), y).backward()
        model.head.bias.grad *= when_bad(torch.nan, 1)
        opt.step()
        if step == 5:
            print(len(replays))
            break
    """
    run = train(script(loop=loop, setup=setup), ["--no-audits"])
    assert run.stdout == "3\n"
    assert "2 seconds for replays ran out" in run.findings[0]["message"]


def test_running_out_of_memory_costs_one_step(train):
    setup = "import tampering; tampering.run_out_of_memory(lambda: step == 2)"
    run = train(script(LOG_OF_ZERO, setup=setup))
    (gap,) = run.events("gap")
    assert (gap["part"], gap["step"], gap["unwatched"]) == ("memory", 2, True)
    assert [(it["step"], it["line"]) for it in run.findings] == [
        (BAD_STEP, run.line_of("# origin"))
    ]


@pytest.mark.fsdp2
def test_compiled_blocks_in_a_large_sharded_job_are_said_to_be_unmeasured(train):
    body = """
        import tampering; tampering.audit_jointly_at_most(ranks=1)
        model.first.compile(backend="eager")
        model.second = torch.compile(model.second, backend="eager")
        fit(shard(model), torch.optim.SGD(model.parameters(), lr=0.1), range(3))
    """
    for record in ranks_of(train(workers(body))):
        assert "compiled" in [gap["part"] for gap in record.events("gap")]


def test_a_step_in_a_cuda_graph_is_said_to_be_unwatched(train):
    setup = "import tampering; tampering.capture_cuda_graph(lambda: step == 3)"
    gaps = {gap["part"]: gap for gap in train(script(setup=setup)).events("gap")}
    assert gaps["steps in a CUDA graph"]["step"] == 3
    assert gaps["steps in a CUDA graph"]["unwatched"]


def test_a_loaded_mapping_may_be_huge_or_refer_to_itself():
    cyclic = {"step": 7}
    cyclic.update(dict.fromkeys(range(1000), cyclic))
    assert len(list(parts_of(cyclic))) == 1
    samples = {index: {"step": index} for index in range(200_000)}
    assert len(list(parts_of(samples))) < 100_000
    assert stated_step({"data": dict.fromkeys(range(1 << 19)), "args": {"step": 3}}, None)[0] == 3


def test_a_check_that_fails_on_its_measurements_is_turned_off_alone(start):
    run = start("""
        import tampering
        tampering.break_function("checks.fp8.Fp8Range._report")
        class Model(nn.Linear):
            def forward(self, x):
                x = (x * 1e4).to(torch.float8_e4m3fn).float().nan_to_num()
                return super().forward(x / 1e4) + torch.arange(4096).bfloat16().mean()
        model = Model(4, 4)
        opt = torch.optim.SGD(model.parameters())
        for step in range(3):
            model(torch.randn(32, 4)).sum().backward()
            opt.step()
    """).finish()
    assert [gap["part"] for gap in run.events("gap")] == ["the Fp8Range check"]
    assert "integer-collision" in [finding["kind"] for finding in run.findings]
