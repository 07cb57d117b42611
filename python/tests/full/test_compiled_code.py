"""Compiled code is audited and diagnosed by uncompiled replays, and compiles no more for it."""

import pytest

from compiling import FAULTS, WAYS, check_unchanged, compiled_script, places
from origins import BAD_STEP

KINDS = {"forward": "invalid-operation", "backward": "singular-gradient"}


def ranges(run):
    keys = ("module", "compute", "inputs", "outputs", "outputGradient", "order")
    first = run.events("layers")[0]
    return first["step"], [[layer.get(key) for key in keys] for layer in first["layers"]]


@pytest.mark.parametrize(("way", "phase"), list(zip(WAYS, [*FAULTS] * 4, strict=False)))
def test_it_has_the_ranges_and_the_origin_of_eager_code_and_runs_as_before(train, way, phase):
    source = compiled_script(way, FAULTS[phase])
    run = train(source)
    assert places(run) == [(KINDS[phase], BAD_STEP, phase, "middle", run.line_of("# origin"))]
    assert [it["step"] for it in run.events("step")] == list(range(8))
    assert run.events("gap") == []
    assert ranges(run) == ranges(train(compiled_script("", FAULTS[phase])))
    check_unchanged(run, train(source, None))


SILENT = {
    "integer-collision": "return self.fc(x) + torch.arange(4096).bfloat16().mean()  # origin",
    "hidden-overflow": "return self.fc(x) * (x.half() * 1e3).pow(2).rsqrt()  # origin",
}


@pytest.mark.parametrize("kind", SILENT)
def test_a_silent_fault_in_a_compiled_block_is_found(train, kind):
    middle = SILENT[kind].replace("x.half()", "x.detach().half()")
    run = train(compiled_script("a block in place", middle, gain="1"))
    assert places(run) == [(kind, 0, "forward", "middle", run.line_of("# origin"))]
    assert run.findings[0]["severity"] == "error"


def test_a_rounded_table_in_a_compiled_model_is_found(train):
    setup = "model.middle.register_buffer('positions', torch.arange(512).bfloat16().float())"
    middle = "return self.fc(x) + (self.positions * 1e-3).mean()  # origin"
    run = train(compiled_script("the model", middle, gain="1", setup=setup))
    assert places(run) == [("integer-collision", 0, "forward", "middle", run.line_of("# origin"))]


def test_a_silent_fault_that_the_compiler_cures_is_only_noted(train):
    # As inductor does, this backend keeps float32 between operations.
    setup = (
        "def widened(x, **_): return x.float()\nOPTIONS = replacing(aten._to_copy.default, widened)"
    )
    middle = "return self.fc(x) * (x.detach().half() * 1e3).pow(2).rsqrt().float() * 1e3"
    (found,) = train(compiled_script("a block", middle, gain="1", setup=setup)).findings
    assert (found["kind"], found["severity"]) == ("hidden-overflow", "info")
    assert "may not have this fault" in found["consequences"][0]


def test_a_block_that_cannot_be_replayed_is_said_to_be_unmeasured(train):
    setup = """
log = open("log", "w")
model.stem.register_forward_hook(lambda *_: log.write(".") and None)
"""
    source = compiled_script("a block", "return self.fc(x)", setup=setup) + "print(log.tell())"
    run = train(source)
    assert [(it["part"], "write" in it["message"]) for it in run.events("gap")] == [
        ("compiled", True)
    ]
    assert run.stdout.split()[-1] == "8"


@pytest.mark.parametrize(("phase", "function"), [("forward", "log"), ("backward", "sqrt")])
def test_a_fault_in_a_compiled_loss_gets_its_line(train, phase, function):
    setup = f"""
@torch.compile(**OPTIONS)
def objective(logits, y):
    loss = F.cross_entropy(logits, y)
    return loss + (logits.abs() * gain).{function}().mean()  # origin

loss_of = lambda x, y: objective(model(x), y) / 2
"""
    run = train(compiled_script("", "return self.fc(x)", setup=setup))
    assert places(run) == [(KINDS[phase], BAD_STEP, phase, None, run.line_of("# origin"))]


def test_a_nan_is_followed_through_a_compiled_loss_whose_input_was_too_large_to_keep(train):
    setup = """
objective = torch.compile(lambda wide: wide.square().mean(), **OPTIONS)
loss_of = lambda x, y: objective(model(x).repeat(1, 100_000))
"""
    run = train(compiled_script("", FAULTS["forward"], setup=setup))
    assert places(run) == [
        (KINDS["forward"], BAD_STEP, "forward", "middle", run.line_of("# origin"))
    ]


def test_a_compiled_step_with_micro_batches_and_a_scaler(train):
    setup = """
scaler = torch.amp.GradScaler("cpu", init_scale=8.0)

@torch.compile(**OPTIONS)
def train_step(x, y):
    scaler.scale(F.cross_entropy(model.head(model.stem(x)), y)).backward()
    loss = loss_of(x, y)
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
"""
    source = compiled_script("", FAULTS["forward"], setup=setup)
    run, eager = train(source), train(source.replace("@torch.compile(**OPTIONS)", ""))
    assert places(run) == [
        (KINDS["forward"], BAD_STEP, "forward", "middle", run.line_of("# origin"))
    ]
    keys = ("step", "loss", "lossScale", "skipped")
    own, expected = (
        [[it.get(key) for key in keys] for it in r.events("step")] for r in (run, eager)
    )
    assert own == expected
    check_unchanged(run, train(source, None))


def test_a_compiled_step_may_hold_a_ddp_model(train):
    setup = """
store = torch.distributed.FileStore("store", 1)
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
model = nn.parallel.DistributedDataParallel(model)
"""
    source = compiled_script("the whole step", FAULTS["forward"], setup=setup)
    run = train(source)
    assert places(run) == [
        (KINDS["forward"], BAD_STEP, "forward", "middle", run.line_of("# origin"))
    ]
    check_unchanged(run, train(source, None))


def test_code_that_was_compiled_before_watch_is_followed(train):
    way = WAYS["the model in place"] + "\nimport ulpscope; ulpscope.watch(model, opt, dir='run')"
    run = train(compiled_script(way, FAULTS["forward"]), None)
    assert places(run) == [
        (KINDS["forward"], BAD_STEP, "forward", "middle", run.line_of("# origin"))
    ]


def test_a_profile_of_a_compiled_step_compiles_nothing(train):
    source = compiled_script("the whole step", "return self.fc(x)")
    run = train(source, ["--profile-at", "3"])
    assert run.findings == []
    check_unchanged(run, train(source, None))
