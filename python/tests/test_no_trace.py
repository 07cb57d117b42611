"""Whatever Python state a forward changes, and whatever fault follows, the run is the same."""

import random
import re
import textwrap

import pytest

# name: (set-up, code in the forward that sets `n`, what to print at the end)
STATE = {
    "global list": ("seen = []", "seen.append(x.detach()); n = len(seen)", "len(seen)"),
    "global number": ("calls = 0", "global calls; calls += 1; n = calls", "calls"),
    "class attribute": ("", "type(self).n = n = getattr(self, 'n', 0) + 1", "model.middle.n"),
    "closure": (
        "def counter():\n    n = 0\n    def tick():\n        nonlocal n\n        n += 1\n"
        "        return n\n    return tick\ntick = counter()",
        "n = tick()",
        "tick()",
    ),
    "default argument": (
        "def tick(seen=[]):\n    seen.append(0)\n    return len(seen)",
        "n = tick()",
        "tick()",
    ),
    "function attribute": ("def box(): pass\nbox.n = 0", "box.n += 1; n = box.n", "box.n"),
    "generator": ("ticks = (i for i in range(999))", "n = next(ticks)", "next(ticks)"),
    "cycle": ("ticks = itertools.cycle(range(7))", "n = next(ticks)", "next(ticks)"),
    "count": ("ticks = itertools.count()", "n = next(ticks)", "next(ticks)"),
    "deque": ("last = collections.deque(range(99))", "n = last.popleft()", "last"),
    "defaultdict": ("by = collections.defaultdict(int)", "by[len(by)] += 1; n = len(by)", "by"),
    "set": ("seen = set()", "seen.add(len(seen)); n = len(seen)", "seen"),
    "slots": (
        "class Box:\n    __slots__ = ['n']\nbox = Box(); box.n = 0",
        "box.n += 1; n = box.n",
        "box.n",
    ),
    "deeply nested": (
        "box = {'a': [types.SimpleNamespace(b={'c': ([[0]],)})]}",
        "box['a'][0].b['c'][0][0][0] += 1; n = box['a'][0].b['c'][0][0][0]",
        "box",
    ),
    "another module": ("types.n = 0", "types.n += 1; n = types.n", "types.n"),
    "environment": ("", "os.environ['N'] = os.environ.get('N', '') + '.'; n = 1", "os.getenv('N')"),
    "thread-local": ("box = threading.local(); box.n = 0", "box.n += 1; n = box.n", "box.n"),
    "context variable": (
        "box = contextvars.ContextVar('n', default=0)",
        "box.set(n := box.get() + 1)",
        "box.get()",
    ),
    "queue": ("todo = queue.Queue()", "todo.put(0); n = todo.qsize()", "todo.qsize()"),
    "file": ("log = open('log', 'w')", "log.write('.'); n = 1", "log.tell()"),
    "text buffer": ("log = io.StringIO()", "log.write('.'); n = 1", "log.getvalue()"),
    "printing": ("", "print('called'); n = 1", "0"),
    "stdout": ("", "sys.stdout.write('called'); n = 1", "0"),
    "logger": (
        "logging.basicConfig(stream=sys.stdout)",
        "logging.getLogger('model').error('called'); n = 1",
        "0",
    ),
    "Python's generator": ("random.seed(0)", "n = random.random()", "random.random()"),
    "numpy's generator": ("numpy.random.seed(0)", "n = numpy.random.rand()", "numpy.random.rand()"),
    "a numpy Generator": ("rng = numpy.random.default_rng(0)", "n = rng.random()", "rng.random()"),
    "a torch Generator": (
        "rng = torch.Generator().manual_seed(0)",
        "n = float(torch.rand((), generator=rng, device='cpu'))",
        "torch.rand((), generator=rng, device='cpu')",
    ),
    "a quasirandom engine": (
        "rng = torch.quasirandom.SobolEngine(1)",
        "n = float(rng.draw(3).sum())",
        "rng.draw(3)",
    ),
    "a cache": (
        "import functools\nseen = []\nrng = functools.cache(lambda _: float(torch.rand(())))",
        "n = rng(len(seen)); seen.append(0)",
        "rng.cache_info().currsize",
    ),
    "array": ("tally = numpy.zeros(2)", "tally[0] += 1; n = tally[0]", "tally"),
    "a tensor, through numpy": (
        "tally = torch.zeros(2, device='cpu')",
        "tally.numpy()[0] += 1; n = 1",
        "tally",
    ),
    "torch's settings": (
        "",
        "n = 1 + torch.backends.cudnn.benchmark; torch.backends.cudnn.benchmark ^= True",
        "torch.backends.cudnn.benchmark",
    ),
    "auxiliary losses": ("", "auxiliary.append(x.float().square().mean()); n = 1", "auxiliary"),
    "forward hook": (
        "model.stem.register_forward_hook(lambda *call: auxiliary.append(call[2].float().mean()))",
        "n = 1",
        "auxiliary",
    ),
    "gradient hook": (
        "norms = []",
        "x.register_hook(lambda gradient: norms.append(0)); n = 1",
        "len(norms)",
    ),
    "main_grad": (
        """
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(weight)
                return x * 1

            @staticmethod
            def backward(ctx, gradient):
                ctx.saved_tensors[0].main_grad.numpy()[...] += 1
                return gradient, None
        model.middle.fc.weight.main_grad = torch.zeros(2, device="cpu")
        """,
        "x = Fused.apply(x, self.fc.weight); n = 1",
        "model.middle.fc.weight.main_grad",
    ),
    "a count of FLOPs": (
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "flops = FlopCounterMode(display=False).__enter__()",
        "n = 1",
        "flops.get_total_flops()",
    ),
}

SCALED = "scaler.scale(loss).backward(); scaler.step(opt); scaler.update()"
ZEROED = "loss.backward(); [p.grad.nan_to_num_(0, 0, 0) for p in model.parameters()]; opt.step()"
# name: (what the layer returns, the end of a step). The run survives each of them.
FAULTS = {
    "a routine skip": ("x", f"loss = loss * (1e9 if is_bad else 1); {SCALED}"),
    "an overflow under a scaler": ("x * (1e9 if is_bad else 1)", SCALED),
    "a singular gradient under a scaler": ("(x.abs() * (not is_bad)).sqrt()", SCALED),
    "a NaN whose gradients the script zeroes": ("x / (not is_bad)", ZEROED),
    "an overflow that the loss never shows": (
        "(x * (1e9 if is_bad else 1)).nan_to_num(0, 1, 1)",
        SCALED,
    ),
}

SCRIPT = """
import collections, contextvars, io, itertools, logging, os, queue, random, sys, threading, types
import numpy
auxiliary = []

class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
{uses}
        x = F.dropout(self.fc(x), 0.1)
        return {result}

model = nn.Sequential(collections.OrderedDict(stem=nn.Linear(4, 8), middle=Middle()))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
{setups}
for step in range(6):
    is_bad = step == 2
    with torch.autocast("cpu", dtype=torch.float16):
        out = model(torch.randn(8, 4))
    loss = out.float().square().mean() + sum(auxiliary)
    auxiliary.clear()
    opt.zero_grad()
    {end}
    print(loss.item().hex())
print([p.sum().item().hex() for p in model.parameters()], torch.rand(1), {prints})
"""


def examples(seed=0):
    """Each kind of state alone, since one that ends a replay would hide the others; then mixes."""
    rng = random.Random(seed)
    mixes = [[kind] for kind in STATE] + [rng.sample(sorted(STATE), 3) for _ in range(5)]
    for kinds in mixes:
        fault = "a routine skip" if "main_grad" in kinds else rng.choice(sorted(FAULTS))
        flags = ["--no-audits"] if "never shows" not in fault and rng.random() < 0.7 else []
        yield pytest.param(kinds, fault, flags, id=f"{' + '.join(kinds)}, {fault}")


@pytest.mark.parametrize(("kinds", "fault", "flags"), list(examples()))
def test_the_run_is_the_same(train, kinds, fault, flags):
    def own(code, index):
        return re.sub(r"\b(seen|ticks?|box|log|rng|tally)\b", rf"\1_{index}", textwrap.dedent(code))

    setups, uses, prints = zip(
        *([own(code, index) for code in STATE[kind]] for index, kind in enumerate(kinds)),
        strict=True,
    )
    script = SCRIPT.format(
        setups="\n".join(setups),
        uses="\n".join(f"        {use}; x = x * float(1 + n / 100)" for use in uses),
        prints=", ".join(prints),
        result=FAULTS[fault][0],
        end=FAULTS[fault][1],
    )
    watched, plain = train(script, flags), train(script, None)
    assert watched.stdout == plain.stdout
    assert bool(watched.findings) != (fault == "a routine skip") or "never shows" in fault


def test_a_model_that_looks_up_builtins_can_still_print_and_warn_after_a_replay(train):
    run = train("""
        import builtins, warnings
        TABLES = {"print": vars(builtins), "warn": vars(warnings)}
        class Net(nn.Linear):
            def forward(self, x, gain):
                assert all(table[name] for name, table in TABLES.items())
                return super().forward(x) / gain
        model = Net(2, 2)
        opt = torch.optim.SGD(model.parameters())
        model(torch.ones(2), 0.0).sum().backward()
        opt.step()
        print("printed")
        warnings.warn("warned")
    """)
    assert [it["op"] for it in run.findings] == ["div"]
    assert (run.stdout, "UserWarning: warned" in run.stderr) == ("printed\n", True)
