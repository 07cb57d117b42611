"""The origin's line in models whose weights or layers are spread over ranks."""

import pytest

from ranks import findings_of, ranks_of
from sharded import assert_one_origin, job

BF16 = "MixedPrecisionPolicy(torch.bfloat16, torch.float32)"
TWO_BY_TWO = "mesh = mesh_of(2, 2); model = fsdp2({}(Net({}), mesh['tp']), mesh['dp'])"
CHECKPOINTED = "run=lambda *args: checkpoint(*args, use_reentrant={})"

# name: the code that makes `model`, the count of ranks, and the ranks in each replica
LAYOUTS = {
    "fsdp2": ("model = fsdp2(Net())", 3, 1),
    "fsdp2-bf16": (f"model = fsdp2(Net(), mp_policy={BF16}, reshard_after_forward=False)", 2, 1),
    "fsdp2-by-columns": (
        "model = fsdp2(Net(), shard_placement_fn=lambda it: Shard(it.dim() - 1))",
        2,
        1,
    ),
    "fsdp2-hybrid": ("model = fsdp2(Net(), mesh_of(2, 2))", 4, 1),
    "fsdp2-checkpointed": (f"model = fsdp2(Net({CHECKPOINTED.format(False)}))", 2, 1),
    "fsdp2-reentrant": (f"model = fsdp2(Net({CHECKPOINTED.format(True)}))", 2, 1),
    "fsdp1": ("model = fsdp1(Net())", 3, 1),
    "fsdp1-bf16": (
        "policy = MixedPrecision(torch.bfloat16)\n"
        "model = fsdp1(Net(), use_orig_params=True, mixed_precision=policy)",
        2,
        1,
    ),
    "tensor": ("model = tensor_parallel(Net(), mesh_of(2))", 2, 2),
    "sequence": ("model = sequence_parallel(Net(), mesh_of(2))", 2, 1),
    "fsdp2-tensor": (TWO_BY_TWO.format("tensor_parallel", ""), 4, 2),
    "fsdp2-sequence-checkpointed": (
        TWO_BY_TWO.format("sequence_parallel", CHECKPOINTED.format(False)),
        4,
        1,
    ),
}
PHASES = ["forward", "backward"]


def failing(layout, phase, more="", before="", **options):
    make, count, width = LAYOUTS[layout]
    body = f"{before}\n{make}\nrun(model, {phase!r}, {count - 1}, rank // {width}, {more})"
    return job(body, count, **options), count - 1


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fault_gets_its_rank_and_line(train, layout, phase):
    script, rank = failing(layout, phase)
    assert_one_origin(train(script, ["--no-audits"]), phase, rank)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("layout", ["fsdp2-bf16", "fsdp1", "fsdp2-tensor"])
def test_training_goes_on_with_the_same_bits(train, layout, phase):
    script, rank = failing(layout, phase, "skips=True")
    run = train(script)
    assert_one_origin(run, phase, rank)
    assert sorted(run.stdout.splitlines()) == sorted(train(script, None).stdout.splitlines())


ASSERTS = """
def check(loss):
    try:
        assert loss.isfinite()
    except AssertionError:
        {}
        raise
"""


@pytest.mark.parametrize(
    ("layout", "cleanup"),
    [
        ("fsdp2", "pass"),
        ("fsdp2", "globals()['kept'] = dist.group.WORLD; dist.destroy_process_group()"),
        ("tensor", "pass"),
        ("fsdp2-tensor", "pass"),
    ],
)
def test_the_scripts_assert_gets_the_line(train, layout, cleanup):
    """Ranks with a finite loss are blocked in backward by then, and still send their shards."""
    script, rank = failing(layout, "forward", "check=check", ASSERTS.format(cleanup))
    assert_one_origin(train(script, exit_code=1), "forward", rank)


@pytest.mark.parametrize(
    ("absence", "reason"),
    [
        ("join_no_replay()", "one did not come"),
        ("freeze_in_a_joint_replay(4)", "stopped answering"),
    ],
)
def test_a_rank_that_does_not_come_neither_hangs_nor_changes_the_job(train, absence, reason):
    script, rank = failing("fsdp2", "forward", "skips=True", "ABSENCE", timeout=16)
    run = train(script.replace("ABSENCE", f"import tampering; rank or tampering.{absence}"))
    (found,) = [it for it in findings_of(run) if "fromRank" not in it]
    assert (found["kind"], found["rank"]) == ("non-finite", rank)
    assert found["module"] == "layers.1"
    assert reason in found["message"]
    plain = train(script.replace("ABSENCE", ""), None)
    assert sorted(run.stdout.splitlines()) == sorted(plain.stdout.splitlines())


def test_without_a_replay_no_tensor_parallel_rank_is_taken_for_the_origin(train):
    body = """
        import ulpscope
        model = tensor_parallel(Net(), mesh_of(2))
        rank or ulpscope.watch(model, dir="run")
        run(model, "forward", 1, 0)
    """
    (found,) = findings_of(train(job(body), None))
    assert "some run without the probe. It may have begun on another rank." in found["message"]


def test_every_micro_batch_is_searched_however_long_a_replay_takes(train):
    body = """
        import tampering; tampering.slow_down_replays(5)
        model = fsdp2(Net())
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(5):
            for part in range(3):
                model.set_requires_gradient_sync(part == 2)
                fault = "backward" if (rank, step, part) == (1, 3, 0) else None
                model(torch.randint(21, (2, 4)), fault).square().mean().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().isfinite():
                opt.step()
            opt.zero_grad()
    """
    assert_one_origin(train(job(body), ["--no-audits"]), "backward", 1)


EXPERTS = """
from torch.distributed.nn.functional import all_to_all_single

class Experts(Layer):
    \"\"\"Every token goes to the other rank's expert, so no rank gets its own NaN back.\"\"\"

    def forward(self, x, divisor, gain):
        tokens = x.flatten(0, 1)
        sizes = [len(tokens) * (other != rank) for other in range(2)]
        swap = lambda it: all_to_all_single(torch.empty_like(it), it, sizes, sizes)
        return swap(super().forward(swap(tokens), divisor, gain)).view_as(x)
"""


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    "sharding", ["", "fully_shard(model, mesh=mesh_of(2), ignored_params=own)"]
)
def test_an_expert_is_blamed_for_what_it_sends_back(train, phase, sharding):
    body = f"model = Net(Experts); own = set(model.layers.parameters())\n{sharding}\n"
    run = train(job(f"{EXPERTS}\n{body}run(model, {phase!r}, 1)"))
    assert_one_origin(run, phase, 1)


def test_a_sum_of_finite_parts_that_overflows_is_one_finding(train):
    body = """
        class Large(Layer):
            def forward(self, x, divisor, gain):
                hidden = self.up(x) * 0 + (0 if divisor else 2e38 / 16)
                return x + self.down(hidden)  # summed
        model = Net(Large)
        nn.init.ones_(model.layers[1].down.weight)
        tensor_parallel(model, mesh_of(2))
        run(model, "forward", rank, 0)
    """
    found = assert_one_origin(train(job(body)), "forward", 0, "layers.1.down", "# summed")
    assert (found["kind"], found["op"]) == ("overflow", "all_reduce")


@pytest.mark.parametrize("phase", PHASES)
def test_float8_shards(train, phase):
    body = f"""
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        model, config = Net(), Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model.layers, config=config)
        run(fsdp2(model, mp_policy={BF16}), {phase!r}, 1)
    """
    assert_one_origin(train(job(body)), phase, 1)


@pytest.mark.parametrize("phase", PHASES)
def test_zero_stage_3(train, phase):
    body = f"""
        os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE="2")
        os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(rank)
        import deepspeed, sys
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile C++.
        model = Net()
        zero = dict(stage=3, stage3_param_persistence_threshold=20, reduce_bucket_size=1000)
        config = dict(train_micro_batch_size_per_gpu=2, zero_optimization=zero)
        opt = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
        torch.manual_seed(rank)
        for step in range(5):
            fault = {phase!r} if (rank, step) == (1, 3) else None
            engine.backward(engine(torch.randint(21, (2, 4)), fault).square().mean())
            engine.step()
    """
    assert_one_origin(train(job(body)), phase, 1)


def test_a_row_parallel_layers_range_is_that_of_the_whole_sum(train):
    body = """
        model = nn.Sequential(nn.Linear(4, 32, bias=False), nn.Linear(32, 4, bias=False))
        nn.init.constant_(model[0].weight, 0.25), nn.init.ones_(model[1].weight)
        parallelize_module(model, mesh_of(2), {"0": ColwiseParallel(), "1": RowwiseParallel()})
        opt = torch.optim.SGD(model.parameters(), lr=0)
        model(torch.ones(2, 4)).sum().backward()
        opt.step()
    """
    for record in ranks_of(train(job(body))):
        layers = {it["module"]: it for it in record.events("layers")[0]["layers"]}
        assert [layers[name]["outputs"][0]["max"] for name in ("0", "1", "")] == [1, 32, 32]


def test_all_replays_of_a_step_share_half_of_the_collective_timeout(train):
    body = """
        import tampering; made = tampering.slow_down_joint_replays(40)
        model = fsdp2(Net())
        opt = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(5):
            model(torch.randint(21, (2, 4))).square().mean().backward()
        model.embed.weight.grad.mul_(torch.nan)  # No replay repeats this.
        opt.step()
        print(len(made))
    """
    run = train(job(body, timeout=120), ["--no-audits"])
    assert run.stdout.split() == ["2", "2"]
    assert "too near to the job's collective timeout" in run.stderr


def test_a_replay_does_not_use_up_the_open_files(train):
    few = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, [len(os.listdir("/dev/fd")) + 40] * 2)
"""
    script, rank = failing("fsdp2", "forward", "skips=True", few)
    (found,) = [it for it in findings_of(train(script)) if "fromRank" not in it]
    assert (found["kind"], found["rank"], found["module"]) == ("non-finite", rank, "layers.1")
    assert "`ulimit -n` is too low" in found["message"]


ACCUMULATES = """
import tampering
replays = tampering.slow_down_replays(0)
model = fsdp2(Net(), {options})
opt = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
for step in range(5):
    for part in range(3):
        model.set_requires_gradient_sync(part == 2)
        fault = "backward" if (rank, step, part) == (1, 3, 1) else None
        model(torch.randint(21, (2, 4)), fault).float().square().mean().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().isfinite():
        opt.step()
    opt.zero_grad()
rank and print(len(replays))
"""


@pytest.mark.parametrize("options", ["", f"mp_policy={BF16}"])
def test_the_failed_micro_batch_is_replayed_first_though_its_gradients_stay_local(train, options):
    run = train(job(ACCUMULATES.format(options=options)), ["--no-audits"])
    assert_one_origin(run, "backward", 1)
    assert run.stdout == "1\n"


def test_a_skipped_step_that_cannot_be_replayed_is_still_reported(train):
    body = f"import tampering; tampering.join_no_replay()\n{ACCUMULATES.format(options='')}"
    run = train(job(body))
    assert {(it["kind"], it["step"]) for it in findings_of(run)} == {("non-finite", 3)}
    assert "The script skipped the update." in run.stderr


BUSY = """
class Busy(Layer):
    \"\"\"It draws, writes in place, and keeps state, so its Python cannot simply run again.\"\"\"

    def forward(self, x, divisor, gain):
        self.seen = [*getattr(self, "seen", ()), None]
        hidden = F.dropout(self.up(self.norm(x)), 0.3).relu_() * torch.rand(())
        hidden[..., 1::2].mul_(self.scale + 1)
        self.scale.add_(1)
        x = x + self.down(root(hidden, gain) * len(self.seen))
        return x.tanh_()

def root(hidden, gain):
    return (hidden.square().add(1) * gain).sqrt()  # root

def busy():
    layer = Busy()
    layer.register_buffer("scale", torch.ones(()))
    return layer
"""


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("fsdp2(Net(busy))", 2),
        ("fsdp1(Net(busy))", 2),
        ("fsdp2(tensor_parallel(Net(busy), mesh_of(2, 2)['tp']), mesh_of(2, 2)['dp'])", 4),
    ],
)
def test_each_blocks_activations_are_dropped_and_come_back_the_same(train, model, count):
    body = f"""{BUSY}
import tampering; remade = tampering.compare_remade_activations()
run({model}, "backward", {count - 1}, rank // {count // 2}, skips=True)
assert len(remade) >= 4 and all(remade), remade
"""
    run = train(job(body, count), ["--no-audits"])
    assert_one_origin(run, "backward", count - 1, marker="# root")


@pytest.mark.parametrize("bias", [True, False])
def test_a_weights_gradient_that_overflows_from_finite_operands_is_found(train, bias):
    body = f"""
        class Wide(Layer):
            def __init__(self):
                super().__init__()
                self.extra = nn.Linear(16, 16, bias={bias})
                self.extra.requires_grad_(False).weight.requires_grad_().detach().zero_()

            def forward(self, x, divisor, gain):
                size = 1 if gain else 1e25
                out = self.extra(x.detach() * size)  # product
                return x + (out - out.detach()) * size
        run(fsdp2(Net(Wide)), "backward", 1, skips=True)
    """
    run = train(job(body), ["--no-audits"])
    assert_one_origin(run, "backward", 1, "layers.1.extra", "# product")


def test_a_tensor_parallel_weights_gradient_that_overflows_is_found(train):
    body = """
        class Wide(Layer):
            def forward(self, x, divisor, gain):
                size = 1 if gain else 1e25
                out = self.up(x.detach() * size)  # product
                return x + self.down((out - out.detach()) * size)
        run(tensor_parallel(Net(Wide), mesh_of(2)), "backward", 1, 0)
    """
    run = train(job(body), ["--no-audits"])
    found = ranks_of(run)[1].findings[-1]  # It replaces one with no line, at the next update.
    place = found["step"], found["module"], found["line"]
    assert place == (3, "layers.1.up", run.line_of("# product"))


def test_a_hook_on_a_tensor_parallel_weight_gets_its_true_gradient(train):
    body = """
        model = tensor_parallel(Net(), mesh_of(2))
        model.layers[2].up.weight.register_hook(lambda it: it / it.to_local().norm().item())
        run(model, "backward", 1, 0, skips=True)
    """
    assert_one_origin(train(job(body), ["--no-audits"]), "backward", 1)


@pytest.mark.parametrize("layout", ["fsdp2-bf16", "tensor"])
def test_activations_that_do_not_fit_come_back_from_the_file(train, layout):
    spills = """
import tampering; loaded = tampering.spill_every_activation()
tampering.replace("replay.memory_limit", "_SMALL", 1)
"""
    script, rank = failing(layout, "backward", "check=lambda _: print(len(loaded))", spills)
    run = train(script, ["--no-audits"])
    assert_one_origin(run, "backward", rank)
    assert any(line.isdigit() and int(line) for line in run.stdout.splitlines())


def test_what_a_custom_operators_python_changes_in_a_replay_is_undone(train):
    body = """
        calls = []

        @torch.library.custom_op("tests::counted", mutates_args=())
        def counted(x: torch.Tensor) -> torch.Tensor:
            calls.append(None)
            return x.clone()

        class Counting(Layer):
            def forward(self, x, divisor, gain):
                return super().forward(x + counted(x.detach()), divisor, gain)
        run(fsdp2(Net(Counting)), "backward", 1, skips=True)
        assert len(calls) == 5 * 3, len(calls)
    """
    assert_one_origin(train(job(body), ["--no-audits"]), "backward", 1)
