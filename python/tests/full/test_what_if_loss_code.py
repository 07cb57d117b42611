"""What-ifs on faults outside the model, under autocast. A verdict may be absent, but not wrong."""

import textwrap

import pytest

from test_what_if import held

SCRIPT = """
import copy
model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(8, 4)
reference = copy.deepcopy(model).requires_grad_(False)
judge = nn.Sequential(nn.Linear(4, 1)).requires_grad_(False)
judge[0].bias.fill_(9000)  # Its scores differ, but not in 16 bits.
opt = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    bad = step == 1
    rewards = torch.ones(8) if bad else torch.arange(8.0)
    opt.zero_grad()
    with torch.autocast("cpu", torch.float16, cache_enabled=False):
{before}
        logits = model(x)
        logp = logits.float().log_softmax(-1)[:, 0]
{after}
    loss.backward()
    opt.step()
"""
NORMALIZED = """
advantages = rewards - rewards.mean()
loss = -(logp * (advantages / advantages.std())).mean()
"""
ON_ITS_OWN_LINE = """
advantages = rewards - rewards.mean()
advantages = advantages / advantages.std()
loss = -(logp * advantages).mean()
"""
GROUPS = """
rewards = rewards.view(2, 4)
rewards = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
loss = -(logp * rewards.flatten()).mean()
"""
OLD_POLICY = """
with torch.no_grad():
    old = (model(x) * (200 if bad else 1)).softmax(-1).half().float()
"""
MATHS, PRECISION, UNDECIDED = "data-or-maths", "precision", "undecided"

# The code before the model's call, the code after it, and the verdict.
LOSSES = {
    "equal rewards": ("", NORMALIZED, MATHS),
    "equal rewards, on a line with no gradient": ("", ON_ITS_OWN_LINE, MATHS),
    "equal rewards, before the model's call": (
        "rewards = (rewards - rewards.mean()) / rewards.std()",
        "loss = -(logp * rewards).mean()",
        MATHS,
    ),
    "equal rewards from a list": ("", "rewards = torch.tensor(rewards.tolist())" + GROUPS, MATHS),
    "one equal group, after sampling and beside a reference model": (
        "with torch.no_grad(): model(x).argmax(-1)\n"
        "rewards = torch.tensor([0, 1, 0, 1, 1, 1, 1, float(bad)])",
        "logp = logp - reference(x).float()[:, 0]" + GROUPS,
        MATHS,
    ),
    "a class with no samples": (
        "counts = torch.tensor([3.0, 5, 0 if bad else 1, 7])",
        "loss = F.cross_entropy(logits, torch.arange(8) % 4, weight=1 / counts)",
        MATHS,
    ),
    "an entropy of one-hot targets": (
        "soft = torch.eye(4).repeat(2, 1) + (0 if bad else 0.1)",
        "loss = (soft * (soft.log() - logits.float().log_softmax(-1))).sum()",
        MATHS,
    ),
    "the gradient of a distance of zero": (
        "",
        "loss = (logits - logits.detach() + (not bad)).float().square().sum().sqrt()",
        MATHS,
    ),
    "rewards that a cast makes equal": (
        "",
        "rewards = (torch.arange(8.0) / 8 + 9000 * bad).half().float()" + NORMALIZED,
        PRECISION,
    ),
    "a probability that rounds to 1": (
        "",
        "loss = -(1 - (logits + 10 * bad).sigmoid()).float().log().mean()",
        PRECISION,
    ),
    "scores that a model rounds": (
        "",
        "if bad: rewards = judge(x).float().flatten()" + NORMALIZED,
        UNDECIDED,
    ),
    "a division by the spread of such scores": (
        "",
        "if bad: rewards = judge(x).float().flatten()\nloss = (logp / rewards.std()).mean()",
        UNDECIDED,
    ),
    "such scores through a list": (
        "if bad: rewards = torch.tensor(judge(x).flatten().tolist())",
        ON_ITS_OWN_LINE,
        UNDECIDED,
    ),
    "the log of an underflow from earlier": (
        OLD_POLICY,
        "loss = (logits.float().log_softmax(-1) - old.log()).mean()",
        UNDECIDED,
    ),
    "a division by an underflow from earlier": (
        OLD_POLICY,
        "loss = (logits.float().softmax(-1) / old).mean()",
        UNDECIDED,
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_fault_in_the_loss_code(start, name):
    *code, expected = LOSSES[name]
    before, after = (textwrap.indent(it, " " * 8) for it in code)
    script = SCRIPT.format(before=before, after=after)
    found = held(start, script)[1].ask("whatIf", dtype="float32")
    assert found["verdict"] == expected, found["message"]


OPTIMIZER = """
class Own(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, g = self.state[weight], weight.grad
{update}

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
nn.init.zeros_(model[0].bias)
opt = Own(model.parameters(), {{}})
for step in range(4):
    opt.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(8, 4)).float().square().mean()
    (loss * {factor}).backward()
    opt.step()
"""
# The update, the loss's factor, and the verdict.
UPDATES = {
    "a trust ratio of a zero weight": ("weight -= 0.01 * g * g.norm() / weight.norm()", 1, MATHS),
    "a moment that overflows float16": (
        "state['m'] = 0.9 * state.get('m', 0) + g.half()\nweight -= 1e-9 * state['m']",
        1e6,
        PRECISION,
    ),
    "a bias correction from step 0": (
        "t = state['t'] = state.get('t', -1) + 1\n"
        "weight -= 0.01 * g / (1 - torch.tensor(0.9) ** t)",
        1,
        MATHS,
    ),
    "a bias correction in bfloat16": (
        "t = state['t'] = state.get('t', 0) + 1\n"
        "weight -= 1e-6 * g / (1 - torch.tensor(0.999, dtype=torch.bfloat16) ** t)",
        1,
        PRECISION,
    ),
    "a variance that rounds below zero": (
        "mean, square = g.bfloat16(), g.square().bfloat16()\n"
        "weight -= 1e-6 * g / (square.float() - mean.float().square() + 1e-8).sqrt()",
        1,
        PRECISION,
    ),
    "a bfloat16 moment of late steps": (
        "t = state['t'] = state.get('t', 0) + 1\n"
        "weight -= 1e-6 * g / (1 - torch.tensor(1 - 0.1**t).bfloat16().float())",
        1,
        UNDECIDED,
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_fault_in_an_optimizer(start, name):
    update, factor, expected = UPDATES[name]
    script = OPTIMIZER.format(update=textwrap.indent(update, " " * 12), factor=factor)
    found = held(start, script)[1].ask("whatIf", dtype="float32")
    assert found["verdict"] == expected, found["message"]
