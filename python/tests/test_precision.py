"""The precision profile's numbers, against a float32 copy that the script runs itself."""

import json
import textwrap

import pytest

from precision import DIGEST
from trainer import Trainer

# Each is the middle of a model, and has something that a tape could get wrong.
MIDDLES = {
    "plain": "return self.fc(x).tanh()",
    "views": "a, b = self.fc(x).chunk(2, -1); return torch.cat([a * b, a.T.T + b[:1]], -1)",
    "in place": "h = self.fc(x); h[:, :4] *= 2; h[0] = 0; h += x; return F.silu(h, inplace=True)",
    "overlapping": "return self.fc(x).unfold(-1, 3, 1).sum(-1).repeat(1, 2)[:, :16]",
    "detached": "h = self.fc(x); return h + (h.tanh() - h).detach()",
    "dropout": "return F.dropout(self.fc(x), 0.3)",
    "attention": "h = self.fc(x)[None, None]; "
    "return F.scaled_dot_product_attention(h, h, h, dropout_p=0.2)[0, 0]",
    "batch norm": "return self.norm(self.fc(x))",
    "tied": "return F.linear(self.fc(x).tanh(), self.fc.weight.T)",
    "complex": "z = torch.view_as_complex(self.fc(x).float().view(-1, 8, 2)); "
    "return torch.view_as_real(z * z).flatten(1)",
    "checkpoint": "return checkpoint(lambda h: self.fc(h).tanh(), x, use_reentrant=False)",
    "reentrant": "return checkpoint(lambda h: self.fc(h).tanh(), x, use_reentrant=True)",
}

SCRIPT = """
    import copy, json
    from torch.utils.checkpoint import checkpoint

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.fc, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
            self.norm = nn.BatchNorm1d(16)

        def forward(self, x, middle):
            return self.head(middle(self, self.stem(x)))

    def gradients(model, middle, batches, is_mixed):
        model.zero_grad()
        for x in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                logits = model(x, middle)
            F.cross_entropy(logits.float(), x[:, :4].argmax(-1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    model = Model()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    errors = []
    for body in MIDDLES:
        exec(f"def middle(self, x): {body}")
        batches = torch.randn(2, 32, 8)
        with torch.random.fork_rng():
            exact = gradients(copy.deepcopy(model), middle, batches, False)
        mixed = gradients(model, middle, batches, True)
        errors.append(((mixed - exact).norm() / exact.norm()).item())
        opt.step()
    print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    script = f"\n    MIDDLES = {list(MIDDLES.values())!r}{SCRIPT}{DIGEST}"
    flags = [f"--profile-at={step}" for step in range(len(MIDDLES))]
    return Trainer(folder / "probed", script, flags).finish(), Trainer(
        folder / "plain", script, None
    ).finish()


def test_profiles_change_no_bit_of_any_of_these(runs):
    probed, plain = runs
    assert probed.exit_code == 0
    assert len(probed.stderr.splitlines()) == 1  # where the run is recorded
    assert probed.stdout == plain.stdout


def test_the_error_is_what_a_float32_copy_gives_and_the_shares_add_up(runs):
    errors = json.loads(runs[1].stdout.splitlines()[0])
    for name, error, profile in zip(MIDDLES, errors, runs[0].events("profile"), strict=True):
        assert profile["error"] == pytest.approx(error, rel=0.15), name
        assert (profile["faithful"], profile["rough"]) == (True, False), name
        assert len(profile["unseen"]) == (profile["step"] == 0), name  # its data's preparation
        assert sum(line["share"] for line in profile["lines"]) == pytest.approx(1, abs=0.01), name


LOOP = """
    model = Model()
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(3):
        x = torch.randn(64, 16)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
"""


def model_with(middle, before=""):
    return f"""{before}
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(16, 64), nn.Linear(64, 16)

        def forward(self, x):
            h = self.stem(x)
            {middle}
            return self.head(h)
    {LOOP}"""


def test_a_share_is_what_float32_on_that_line_removes(train):
    script = model_with("h = (h + 12) - 12  # coarse\n            h = (h.tanh() + 2) - 2  # finer")
    run = train(script, ["--profile-at", "1", "--no-audits"])
    (profile,) = run.events("profile")
    first, second = profile["lines"][:2]
    assert [first["line"], second["line"]] == [run.line_of("coarse"), run.line_of("finer")]
    removed = 1 - (first["errorInFloat32"] / profile["error"]) ** 2
    assert first["share"] == pytest.approx(removed, abs=0.15)
    assert profile["floor"] < profile["error"] / 2
    assert second["errorInFloat32"] < profile["error"]


def test_a_step_at_its_floor_has_only_its_first_line_confirmed(train):
    run = train(model_with("h = h.tanh()"), ["--profile-at", "1", "--no-audits"])
    (profile,) = run.events("profile")
    assert profile["error"] == pytest.approx(profile["floor"], rel=0.25)
    assert ["errorInFloat32" in line for line in profile["lines"][:2]] == [True, False]


def test_the_scripts_python_runs_once_and_what_it_hides_is_named(train):
    custom = """
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            print("forward")
            return h.view_as(h)

        @staticmethod
        def backward(ctx, gradient):
            print("backward")
            return -gradient
    """
    run = train(model_with("h = Reverse.apply(h)", custom), ["--profile-at", "1", "--no-audits"])
    assert run.stdout.split() == ["forward", "backward"] * 3
    (profile,) = run.events("profile")
    (unseen,) = profile["unseen"]
    assert unseen["what"].endswith("goes into the backward of Reverse")
    assert profile["faithful"]


def test_ddp_and_a_table_that_renormalizes_itself_are_followed(train):
    script = """
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        layers = nn.Sequential(nn.Embedding(16, 8, max_norm=1.0), nn.GRUCell(8, 8), nn.Linear(8, 4))
        model = nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
        opt = torch.optim.SGD(model.parameters(), lr=1e-2)
        for step in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randint(16, (32,))).float().square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    script = textwrap.dedent(script) + textwrap.dedent(DIGEST)
    run = train(script)
    (profile,) = run.events("profile")
    assert profile["faithful"] and 0 < profile["error"] < 0.02
    assert run.stdout == train(script, None).stdout


def test_a_step_that_does_not_repeat_blames_nothing(train):
    run = train(model_with("h = (h + 300) - 300; h.register_hook(lambda g: 5 * g)"))
    assert [it["faithful"] for it in run.events("profile")][:2] == [False, False]
    assert run.findings == []


def test_a_fused_path_in_evaluation_is_left_alone(train):
    frozen = """
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().requires_grad_(False)
    """
    middle = 'with torch.autocast("cpu", enabled=False): h = h + layer(x[None])[0].repeat(1, 4)'
    script = model_with(middle, frozen) + DIGEST
    run = train(script, ["--profile-at", "1"])
    assert run.stdout == train(script, None).stdout
    assert "TransformerEncoderLayer in evaluation" in run.events("profile")[0]["unseen"][0]["what"]


def test_tf32_products_are_compared_with_wider_ones(train):
    """There is no TF32 on a CPU, so this checks only that such products are taken as rounding."""
    pretend = """
    import tampering
    tampering.replace("precision.calls", "uses_tf32", lambda name, device: True)
    """
    script = model_with("pass", pretend).replace("torch.bfloat16", "enabled=False")
    (profile,) = train(script, ["--profile-at", "1", "--no-audits"]).events("profile")
    assert profile["dtypes"] == ["tf32"]
    assert 0 < profile["error"] == profile["floor"] < 1e-5


LARGE = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(100, 16, padding_idx=70)
            self.conv = nn.Conv2d(16, 16, 1, bias=False)
            nn.utils.parametrizations.weight_norm(self.conv, dim=3)
            self.across = nn.Parameter(torch.randn(16, 16) / 4)
            self.head = nn.Linear(16, 100)
            self.head.weight = self.table.weight

        def forward(self, ids):
            h = self.conv(self.table(ids).mT[..., None])[:, :, 2:, 0].mT.tanh() @ self.across
            return self.head(h) / 4

    model = Model().to(DTYPE)
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(2):
        opt.zero_grad()
        for ids in torch.randint(100, (2, 3, 9)):
            with torch.autocast("cpu", torch.bfloat16, enabled=DTYPE == torch.float32):
                logits = model(ids)[:, 1:].contiguous().float()
            F.cross_entropy(logits.view(-1, 100), ids[:, 3:].flatten(), ignore_index=5).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        opt.step()
"""
TIGHT = """
    import tampering
    for name, value in {"_SMALL": 0, "_UNCHECKED": 0, "_TARGET": -1}.items():
        tampering.replace("precision.store", name, value)
    tampering.replace("precision.trials", "_LEAST_PART", 200)
    tampering.replace("precision.trials", "_BYTES_PER_ELEMENT", 1 << 40)
"""


@pytest.mark.parametrize("dtype", ["torch.float32", "torch.bfloat16"])
def test_operations_in_parts_and_tensors_on_disk_give_the_same_profile(train, dtype):
    script, flags = LARGE.replace("DTYPE", dtype), ["--profile-at", "1", "--no-audits"]
    (roomy,) = train("\n" * TIGHT.count("\n") + script, flags).events("profile")
    (tight,) = train(TIGHT + script, flags).events("profile")
    assert (tight["faithful"], tight["dtypes"]) == (True, ["bfloat16"])
    for figure in ("error", "floor"):
        # The CPU sums a convolution's gradient over the batch in 16 bits, and the parts do not.
        assert tight[figure] == pytest.approx(roomy[figure], rel=0.1)
    shares = [{it["line"]: it["share"] for it in each["lines"]} for each in (roomy, tight)]
    assert shares[1] == pytest.approx(shares[0], abs=0.1)


def test_grouped_convolutions_in_parts_give_the_same_profile(train):
    # The first one's parts begin and end inside its groups. The second one's have several groups.
    script = """
    model = nn.Sequential(nn.Conv1d(16, 24, 7, groups=4), nn.Conv1d(24, 24, 15, groups=24))
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(2):
        opt.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            result = model(torch.randn(1, 16, 28))
        result.float().square().mean().backward()
        opt.step()
    """
    flags = ["--profile-at", "1", "--no-audits"]
    (roomy,), (tight,) = (train(it + script, flags).events("profile") for it in ("", TIGHT))
    assert tight["faithful"]
    assert tight["error"] == pytest.approx(roomy["error"], rel=0.1)


def test_a_deep_model_that_rounds_differently_in_parts_still_counts_as_repeated(train):
    script = """
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()])
    opt = torch.optim.SGD(model.bfloat16().parameters(), lr=0)
    for step in range(2):
        model(torch.randn(32, 64).bfloat16()).float().square().mean().backward()
        opt.step()
        opt.zero_grad()
    """
    # Such short sums seldom round differently in another order, so the parts are moved a little.
    reordered = """
    import tampering
    tampering.replace("precision.trials", "_LEAST_PART", 2048)
    tampering.replace("precision.trials", "_BYTES_PER_ELEMENT", 1 << 40)
    tampering.replace("precision.store", "_ALLOWANCE", 1)
    affine = lambda x, weight, bias: (x @ weight + bias) * (1 + 2**-11)
    tampering.replace("precision.split_products", "_affine", affine)
    """
    strict = """tampering.replace("precision.analysis", "_OTHER_ROUNDINGS", 0)"""
    flags = ["--profile-at", "1", "--no-audits"]
    profiles = [train(reordered + it + script, flags).events("profile") for it in ("", strict)]
    assert [it["faithful"] for (it,) in profiles] == [True, False]


def test_a_profile_that_does_not_fit_is_given_up(train):
    script = model_with("pass", TIGHT.replace('"_TARGET"', '"_ALLOWANCE"'))
    asked = train(script, ["--profile-at", "1", "--no-audits"])
    assert "MiB more memory than training" in asked.stderr
    automatic = train(script)
    assert asked.events("profile") == automatic.events("profile") == []
    assert "more memory than training" in automatic.events("profiling")[0]["message"]
    assert "not profiled" not in automatic.stderr


@pytest.mark.parametrize("result", ["graph", "aot_eager(graph, inputs)"])
def test_a_script_that_compiles_is_profiled_around_that_and_compiles_no_more(train, result):
    compiled = f"""
    from torch._dynamo.backends.debugging import aot_eager
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph)
        return {result}
    squash = torch.compile(lambda h: h.tanh(), backend=backend)
    with torch.autocast("cpu", torch.bfloat16):
        squash(torch.randn(64, 64, dtype=torch.bfloat16, requires_grad=True) * 1)
    """
    script = model_with("h = (squash(h) + 100) - 100  # coarse", compiled)
    script += f"    print(len(graphs)){DIGEST}"
    run = train(script)
    assert [it["line"] for it in run.findings] == [run.line_of("# coarse")]
    profiled = train(script, ["--no-audits", "--profile-at=1"])
    assert run.stdout == profiled.stdout == train(script, None).stdout


def test_compiled_code_that_prepares_the_data_is_compiled_once(train):
    script = """
        graphs = []
        augment = torch.compile(lambda x: x.sin(), backend=lambda it, _: graphs.append(it) or it)
        model = nn.Linear(8, 8)
        opt = torch.optim.SGD(model.parameters(), lr=1e-2)
        for step in range(4):
            model(augment(torch.randn(4, 8))).sum().backward()
            opt.step()
        print(len(graphs))
    """
    assert train(script).stdout == "1\n"


def test_a_long_setup_is_left_alone_after_its_start(train):
    script = """
        x = torch.zeros(1)
        print(torch.overrides.has_torch_function((x,)))
        for _ in range(50_010):
            x.neg()
        print(torch.overrides.has_torch_function((x,)), __import__("sys").getprofile())
    """
    assert train(script).stdout.split() == ["True", "False", "None"]


def test_a_masks_constant_does_not_hide_the_line_before_it(train):
    body = """h = h + 100  # coarse
            h = h.masked_fill(torch.arange(64) < 8, -1e9)
            h = (h.float() - 100).relu()"""
    run = train(model_with(body))
    assert [it["line"] for it in run.findings] == [run.line_of("# coarse")]


def test_a_step_that_never_comes_is_said(train):
    run = train(model_with("pass"), ["--profile-at", "50", "--no-audits"])
    assert "Step 50 was not profiled, as the run had no such step." in run.stderr
