"""A job that needs gigabytes on a GPU keeps its peak and its bits, also with none to spare."""

import json

import pytest

from trainer import DEVICE

WIDTH, TOKENS = (1024, 8192) if DEVICE == "cuda" else (16, 32)

SCRIPT = """
import json, os
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
if MOST_BYTES:
    torch.cuda.set_per_process_memory_fraction(MOST_BYTES / torch.cuda.mem_get_info()[1])

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, divisor, scale):
        h = self.down(F.gelu(self.up(self.norm(x)))) / divisor  # forward
        return x + h + (h.square().mean(-1, keepdim=True) * scale).sqrt()  # backward

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(8))
        self.head = nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x, fault):
        for index, block in enumerate(self.blocks):
            here = fault if index == 5 else None
            x = block(x, float(here != "forward"), float(here != "backward"))
        return self.head(x)

model = Model().to(device=DEVICE)
opt = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
scaler = torch.amp.GradScaler(DEVICE, init_scale=1.0)
for step in range(7):
    x = torch.randn(TOKENS, WIDTH, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = F.cross_entropy(model(x, FAULT if step == 4 else None), x.argmax(-1))
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
sums = [p.double().sum().item() for p in model.parameters()]
print(json.dumps(dict(allocated=peaks[0], reserved=peaks[1], sums=sums)))
"""


def script(fault, most_bytes=None):
    settings = {"DEVICE": DEVICE, "WIDTH": WIDTH, "TOKENS": TOKENS, "FAULT": fault}
    settings["MOST_BYTES"] = most_bytes
    return "".join(f"{name} = {value!r}\n" for name, value in settings.items()) + SCRIPT


@pytest.mark.parametrize("is_full", [False, True], ids=["with room", "with none"])
@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        (None, []),
        (None, ["--profile-at=4"]),
        ("forward", []),
        ("forward", ["--no-audits"]),
        ("backward", []),
        ("backward", ["--no-audits"]),
    ],
    ids=str,
)
def test_the_peak_and_the_weights_stay(train, fault, flags, is_full):
    plain = json.loads(train(script(fault), None).stdout)
    run = train(script(fault, plain["reserved"] if is_full else None), flags)
    watched = json.loads(run.stdout)
    assert watched["sums"] == plain["sums"]
    assert watched["allocated"] <= 1.05 * plain["allocated"]
    found = [(it["step"], it["phase"], it["line"]) for it in run.findings]
    assert found == ([(4, fault, run.line_of(f"# {fault}"))] if fault else [])
    if "--profile-at=4" in flags:
        (profile,) = [it for it in run.events("profile") if it["step"] == 4]
        assert profile["faithful"] and 0 < profile["error"] < 0.1
