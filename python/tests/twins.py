"""A small model, trained by a script that has a silent fault and by its healthy twin."""

import textwrap
from dataclasses import dataclass

MODEL = """
import copy

class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x):
{middle}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle, self.head = nn.Linear(8, 32), Middle(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.middle(self.stem(x.to(self.stem.weight.dtype))))

def build(dtype=torch.float32, lr=1e-2, **options):
    model = Model().to(dtype)
    return model, torch.optim.AdamW(model.parameters(), lr=lr, **options)

def loss_of(model, dtype=None, rows=64):
    x = torch.randn(rows, 8)
    with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
        return F.cross_entropy(model(x).float(), x[:, :4].argmax(-1))

def plain_step(dtype=None):
    opt.zero_grad()
    loss_of(model, dtype).backward()
    opt.step()

def scaled_step():
    opt.zero_grad()
    scaler.scale(loss_of(model, torch.float16)).backward()
    scaler.step(opt)
    scaler.update()

model, opt = build()
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
"""


@dataclass
class Case:
    """`BROKEN` is True in the failing script and False in its twin."""

    kind: str
    step: int | None
    module: str | None
    loop: str = "for step in range(20): scaled_step()"
    middle: str = "return self.norm(self.fc(x))"

    def script(self, broken):
        middle = textwrap.indent(textwrap.dedent(self.middle), " " * 8)
        return f"BROKEN = {broken}\n{MODEL.format(middle=middle)}{textwrap.dedent(self.loop)}"
