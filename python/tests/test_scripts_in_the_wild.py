"""Scripts in other people's styles: each fault on its `# origin` line, and look-alikes in peace."""

import textwrap

import pytest

COMMON = """
BF16, FP16 = torch.bfloat16, torch.float16

class Net(nn.Module):
    def __init__(self, middle=lambda self, x: x, **buffers):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8, bias=False), nn.Linear(8, 1), middle
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype))
        return self.last(self.middle(self, x)).float().square().mean()

def fit(model, loss=None, after=lambda: None, opt=None):
    opt = opt or torch.optim.AdamW(model.parameters(), lr=3e-2)
    for step in range(5):
        opt.zero_grad()
        (loss(step) if loss else model(torch.randn(8, 8))).backward()
        opt.step()
        with torch.no_grad():
            after()

def in_fp16(model, gain=1):
    with torch.autocast("cpu", dtype=FP16):
        return model(torch.randn(8, 8) * gain)
"""

ROTARY = """
    def rotate(self, x):
        positions = self.positions[: len(x)].float()  # origin
        return x * positions.cos()[:, None].to(x.dtype)
    model = Net(rotate, positions=torch.arange(2048.0)).to(BF16)
    fit(model, lambda step: model(torch.randn(LENGTH, 8)))
"""

EMA = """
    model = Net().to(BF16)
    shadows = [p.detach().to(DTYPE, copy=True) for p in model.parameters()]
    def average():
        for shadow, weight in zip(shadows, model.parameters()):
            shadow.sub_((1 - 0.9999) * (shadow - weight))  # origin
    fit(model, after=average)
"""

RESUME = """
    model = Net()
    make = lambda: torch.optim.SGD(model.parameters(), lr=0.1, momentum=MOMENTUM)
    other = torch.optim.Adam(model.parameters())
    fit(model, opt=other)
    torch.save({"model": model.state_dict(), "opt": other.state_dict()}, "last.pt")
    torch.save({"epoch": 1}, "progress.pt")
    model.load_state_dict(torch.load("last.pt")["model"])  # origin
    fit(model, opt=make())
"""

# The kind, the step, words of the message, and the script.
FAULTS = {
    "positions cast with the model": (
        "integer-collision",
        0,
        "407",
        ROTARY.replace("LENGTH", "600"),
    ),
    "a rotary table built in bf16": (
        "integer-collision",
        0,
        "the table cos",
        """
        angles = torch.outer(torch.arange(1024, dtype=BF16), torch.rand(8, dtype=BF16))
        model = Net(lambda self, x: x * self.cos[: len(x)], cos=angles.cos()).to(BF16)  # origin
        fit(model, lambda step: model(torch.randn(600, 8)))
        """,
    ),
    "an EMA by subtraction": ("lost-ema-update", 0, "keeps 0%", EMA.replace("DTYPE", "BF16")),
    "an epsilon that ends in NaN": (
        "invalid-operation",
        3,
        "epsilon of 1e-12 is zero in float16",
        """
        def normalize(self, x):
            variance = (x * x).mean(-1, keepdim=True) + 1e-12
            return x / variance.sqrt()  # origin
        model = Net(normalize)
        fit(model, lambda step: in_fp16(model, gain=step != 3))
        """,
    ),
    "an epsilon in a cross-entropy written out": (
        "invalid-operation",
        3,
        "epsilon of 1e-08 is zero in float16",
        """
        model = Net()
        def loss(step):
            chance = (in_fp16(model).half() + 20 * (step == 3)).sigmoid()
            return -torch.log(1 - chance + 1e-8)  # origin
        fit(model, loss)
        """,
    ),
    "a packed sequence that holds NaN": (
        "non-finite-input",
        2,
        "LSTM",
        """
        model = nn.LSTM(8, 8)
        def loss(step):
            x = torch.randn(5, 2, 8) * (torch.nan if step == 2 else 1)
            packed, _ = model(nn.utils.rnn.pack_padded_sequence(x, [5, 3]))  # origin
            return packed.data.square().mean()
        fit(model, loss)
        """,
    ),
    "a running variance that overflows beside a finite loss": (
        "poisoned-buffer",
        3,
        "variance now holds Inf",
        """
        def track(self, x):
            self.variance.lerp_((x * x).detach().mean(0).float(), 0.1)
            return x.tanh()
        model = Net(track, variance=torch.ones(8))
        def loss(step):
            with torch.autocast("cpu", dtype=FP16):
                return model(torch.randn(8, 8) * (1000 if step == 3 else 1))  # origin
        fit(model, loss)
        """,
    ),
    "a loop that leaves at a NaN": (
        "overflow",
        3,
        "exp",
        """
        model = Net(lambda self, x: x.exp())  # origin
        opt = torch.optim.Adam(model.parameters())
        for step in range(6):
            loss = in_fp16(model, gain=100 if step == 3 else 1)
            if not loss.isfinite():
                break
            loss.backward()
            opt.step()
        """,
    ),
    "clipping imported from its own module": (
        "clip-before-unscale",
        0,
        "1024",
        """
        from torch.nn.utils.clip_grad import clip_grad_norm_
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=1024.0)
        opt = torch.optim.Adam(model.parameters())
        scaler.scale(in_fp16(model)).backward()
        clip_grad_norm_(model.parameters(), 1.0)  # origin
        scaler.step(opt)
        """,
    ),
    "a resume from one of several files": (
        "resume-without-state",
        5,
        "SGD",
        RESUME.replace("MOMENTUM", "0.9"),
    ),
}

HEALTHY = {
    "the exact start of a rounded table": ROTARY.replace("LENGTH", "200"),
    "an EMA in float32": EMA.replace("DTYPE", "torch.float32"),
    "a resume with no state to restore": RESUME.replace("MOMENTUM", "0"),
    "an evaluation on missing data at the end": """
        model = Net()
        fit(model)
        model.eval()(torch.full((8, 8), torch.nan))
    """,
    "weight decay by hand": """
        model = Net().to(BF16)
        fit(model, after=lambda: [p.mul_(0.999) for p in model.parameters()])
    """,
    "whole numbers as regression targets": """
        model = nn.Linear(8, 1).to(BF16)
        x, prices = torch.randn(256, 8, dtype=BF16), torch.randint(0, 5000, (256, 1))
        fit(model, lambda step: F.l1_loss(model(x), prices.to(BF16)))
    """,
}

UNCHANGED = {
    "a device block around the model's call": """
        model = Net()
        def loss(step):
            torch.set_default_device("cpu" if step % 2 else None)
            with torch.device("meta"):
                result = model(torch.ones(8, 8, device="cpu"))
            print(torch.ones(1).device)
            return result
        fit(model, loss)
    """,
    "objects that change in a forward pass which is replayed": """
        class Memory:
            def __init__(self):
                self.seen = []
        class Model(nn.Linear):
            def forward(self, x, memory):
                for seen in (memory.seen, self.memory.seen, self.log["seen"]):
                    seen.append(1)
                return super().forward(x).exp().sum()
        model, memory = Model(8, 8), Memory()
        model.memory, model.log = Memory(), {"seen": []}
        fit(model, lambda step: model(torch.randn(8, 8) * (1e4 if step == 4 else 1), memory))
        print(memory.seen, model.memory.seen, model.log)
    """,
    "a loss that is traced after the model's call": """
        model = Net()
        def squash(y):
            return y / (y.abs() + 1)
        def loss(step):
            y = model(torch.ones(8, 8))
            traced = torch.jit.trace(squash, y.detach())
            print([node.kind() for node in traced.graph.nodes()])
            return traced(y)
        fit(model, loss)
    """,
}


def whole(script):
    return COMMON + textwrap.dedent(script)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_the_one_finding(train, name):
    kind, step, words, script = FAULTS[name]
    run = train(whole(script))
    (found,) = run.findings
    assert (found["kind"], found["step"], found["line"]) == (kind, step, run.line_of("# origin"))
    assert words in found["message"]
    assert found["severity"] != "info"


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_has_no_finding(train, name):
    assert train(whole(HEALTHY[name])).findings == []


@pytest.mark.parametrize("name", UNCHANGED)
def test_the_script_behaves_as_it_does_unwatched(train, name):
    script = whole(UNCHANGED[name])
    assert train(script).stdout == train(script, None).stdout != ""


def test_a_saved_output_brings_no_warning(train):
    script = """
        model = Net()
        def loss(step):
            result = in_fp16(model)
            torch.save(result, "output.pt")
            return result
        fit(model, loss)
    """
    assert "Warning" not in train(whole(script)).stderr


def test_nothing_is_read_while_a_cuda_graph_is_captured(train):
    script = """
        from unittest.mock import patch
        model = Net()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        fit(model, opt=opt)
        capturing = dict(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
        with patch.multiple(torch.cuda, **capturing):
            fit(model, opt=opt)
        fit(model, opt=opt)
    """
    assert len(train(whole(script)).events("step")) == 10
