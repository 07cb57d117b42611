"""A small model with a fault to put in, on step BAD_STEP."""

import textwrap

BAD_STEP = 5

SCRIPT = """
from torch.utils.checkpoint import checkpoint

def when_bad(bad, good):
    return bad if step == {bad_step} else good

class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
{middle}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle, self.head = nn.Linear(4, 8), Middle(), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head({call})

model = Model()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
{setup}
for step in range(8):
    x, y = torch.randn(16, 4), torch.randint(0, 3, (16,))
    opt.zero_grad()
{loop}
"""


def script(
    middle="return self.fc(x)",
    call="self.middle(x)",
    loop="F.cross_entropy(model(x), y).backward()\nopt.step()",
    setup="",
):
    return SCRIPT.format(
        bad_step=BAD_STEP,
        middle=textwrap.indent(textwrap.dedent(middle), " " * 8),
        call=call,
        setup=textwrap.dedent(setup),
        loop=textwrap.indent(textwrap.dedent(loop), " " * 4),
    )


LOG_OF_ZERO = "return self.fc((x.abs() * when_bad(0, 1)).log())  # origin"
SQRT_AT_ZERO = "return self.fc((x.abs() * when_bad(0, 1)).sqrt())  # origin"
