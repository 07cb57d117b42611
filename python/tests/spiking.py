"""Scripts that spike, and how to read their findings."""

import textwrap

from trainer import FIXTURES

SMALL = """
import os
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
opt = torch.optim.AdamW(model.parameters(), lr=2e-2)
teacher = torch.randn(8, 4)

def batch(rows=32):
    x = torch.randn(rows, 8)
    return x, (x @ teacher).tanh() + 0.3 * torch.randn(rows, 4)

def fit(x, y):
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()
"""


def fixture(name, **settings):
    """Returns a script that runs one of test/fixtures/spikes with these environment variables."""
    variables = {key: str(value) for key, value in settings.items()}
    path = str(FIXTURES / "spikes" / f"{name}.py")
    return f"import os, runpy; os.environ.update({variables!r}); runpy.run_path({path!r})"


def small(loop):
    return SMALL + textwrap.dedent(loop)


def spikes_of(run):
    return [finding for finding in run.findings if finding["kind"] == "loss-spike"]


def verdict(finding):
    return finding["step"], finding["severity"], finding["cause"], finding.get("mechanism")
