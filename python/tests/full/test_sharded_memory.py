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
