"""A joint replay keeps one block's activations at a time, whatever the blocks are made of."""

import pytest

from sharded import assert_one_origin, job

# Each of 12 blocks makes 7 tensors of this size or more on a rank, and saves at least 3.
HIDDEN_BYTES = 1 << 20
DEEP = """
import numpy as np, tampering

class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        np.tanh(x.detach().numpy(), out=result.numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].square())

class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope

class Wide(Layer):
    def forward(self, x, divisor, gain):
        (hidden,) = [{activation}(self.up(self.norm(x)))]
        return x + self.down(self.root(hidden=hidden, gain=gain))

    def root(self, **given):
        return (given["hidden"].square().add(1) * given["gain"]).sqrt()  # root

model = Net()
model.layers = nn.ModuleList(Wide(hidden={hidden}) for _ in range(12))
model.register_forward_pre_hook(lambda _, args: (args[0].repeat(1, 64), args[1]))
totals = tampering.watch_allocated_bytes()
run({spread}, "backward", 1, 0, skips=True)
rank and print("added", max(totals) - totals[0])
"""
SPREADS = {"tensor": ("tensor_parallel(model, mesh_of(2))", 1024), "fsdp2": ("fsdp2(model)", 512)}


@pytest.mark.parametrize(
    ("spread", "activation"),
    [
        ("tensor", "torch.tanh"),
        ("tensor", "Kernel.apply"),
        ("fsdp2", "Kernel.apply"),
        ("fsdp2", "Stashing.apply"),
    ],
)
def test_a_diagnosis_adds_about_one_blocks_activations(train, spread, activation):
    code, hidden = SPREADS[spread]
    body = DEEP.format(activation=activation, spread=code, hidden=hidden)
    run = train(job(body), ["--no-audits"])
    assert_one_origin(run, "backward", 1, marker="# root")
    (added,) = [int(it.split()[1]) for it in run.stdout.splitlines() if it.startswith("added")]
    assert 3 * HIDDEN_BYTES < added < 9 * HIDDEN_BYTES


UNSEEN_WRITES = """
import tampering

def filled(like):
    result = torch.zeros(like.shape)
    result.numpy()[...] = 3
    return result

# The probe takes it for a kernel's launcher, and so does not look inside.
filled.__code__ = filled.__code__.replace(co_filename="/triton/runtime/jit.py")

class Hidden(Layer):
    def forward(self, x, divisor, gain):
        hidden = self.up(self.norm(x))
        scale = torch.ones(hidden.shape)
        values, earlier = scale.numpy(), hidden * 2
        for part in range(3):
            values[...] = part + 2
            hidden = (hidden + scale).sin()
        hidden = hidden * earlier * filled(hidden)
        return x + self.down((hidden.square().add(1) * gain).sqrt())  # root

remade = tampering.compare_remade_activations()
run({spread}, "backward", 1, 0, skips=True)
assert len(remade) >= 4 and all(remade), remade
"""


@pytest.mark.parametrize(
    "spread", ["fsdp2(Net(Hidden))", "tensor_parallel(Net(Hidden), mesh_of(2))"]
)
def test_activations_come_back_the_same_though_torch_does_not_see_a_write(train, spread):
    run = train(job(UNSEEN_WRITES.format(spread=spread)), ["--no-audits"])
    assert_one_origin(run, "backward", 1, marker="# root")


LATE_WRITE = """
aliases = []

class Divides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.divisor = torch.ones_like(x)
        aliases.append(ctx.divisor.detach())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.divisor  # divides

class Late(Net):
    def forward(self, tokens, fault=None):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, 1.0, 1.0)
        aliases[-2].fill_(float(not fault))
        aliases.clear()
        return self.head(x)

class Dividing(Layer):
    def forward(self, *args):
        return Divides.apply(super().forward(*args))

run(fsdp2(Late(Dividing)), "backward", 1, skips=True)
"""


def test_a_tensor_on_a_context_gets_a_later_write_through_an_alias(train):
    assert_one_origin(train(job(LATE_WRITE), ["--no-audits"]), "backward", 1, marker="# divides")


HEAVY = """
import tampering

class Heavy(Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(1024, 1024) for _ in range(3))

    def forward(self, x, divisor, gain):
        wide = x.repeat(1, 1, 64)
        for _ in range({turns}):
            wide = self.third(self.second(self.first(wide).tanh()).tanh())
        return super().forward(x + wide[..., :16] + {extra}, divisor, gain)

def fetch(sandbox, block, weights, size, receive):
    fetched.append(size)
    fetching(sandbox, block, weights, size, receive)

fetched, fetching = [], tampering.replace("replay.sandbox", "Sandbox._fetch", fetch)
fetch.__code__ = fetch.__code__.replace(co_filename=fetching.__code__.co_filename)
totals = tampering.watch_allocated_bytes()
run(fsdp2(Net(Heavy)), "{phase}", 1, skips=True)
assert os.sched_getscheduler(0) == os.SCHED_OTHER
rank and print("weights", (max(totals) - totals[0]) / (4 << 20), sum(fetched) / (4 << 20))
"""


def weights_held_and_fetched(train, phase, turns=1, extra="0"):
    """Counts in weights of the large layers, of which each of three blocks has three."""
    run = train(job(HEAVY.format(phase=phase, turns=turns, extra=extra)), ["--no-audits"])
    assert_one_origin(run, phase, 1)
    (line,) = [it for it in run.stdout.splitlines() if it.startswith("weights")]
    return [float(it) for it in line.split()[1:]]


@pytest.mark.parametrize(("phase", "most_fetched"), [("forward", 9), ("backward", 13)])
def test_a_diagnosis_holds_only_part_of_a_blocks_weights(train, phase, most_fetched):
    held, fetched = weights_held_and_fetched(train, phase)
    assert 1 <= held < 2 and 9 <= fetched < most_fetched + 1


def test_a_block_that_keeps_switching_between_its_layers_is_fetched_whole(train):
    _, fetched = weights_held_and_fetched(train, "forward", turns=20)
    assert 9 <= fetched < 4 * 9 + 1


def test_a_weight_is_there_for_code_that_reads_it_with_no_operation(train):
    needs_memory = "0 * (self.first.weight.untyped_storage().nbytes() or os._exit(3))"
    held, _ = weights_held_and_fetched(train, "backward", extra=needs_memory)
    assert held >= 3
