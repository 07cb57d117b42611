"""One small model with a fault to switch on, for each training framework to train."""

import textwrap

BAD_STEP = 3

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.drop, self.head = nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 4)
        self.dtypes = set()

    def forward(self, x, labels, gain):
        x = self.stem(x.to(self.stem.weight.dtype))
        self.dtypes.add(x.dtype)
        logits = self.head(self.drop(x) / gain.to(x.dtype)[:, None])  # origin
        return dict(loss=F.cross_entropy(logits.float(), labels), logits=logits)

# Two micro-batches of four rows make a step.
x = torch.randn(64, 8)
gain = torch.ones(64)
gain[8 * BAD_STEP + 5] = 0.0 if BROKEN else 1.0
rows = [dict(x=x[i], labels=x[i, :4].argmax(), gain=gain[i]) for i in range(64)]
batches = torch.utils.data.DataLoader(rows, batch_size=4)
model = Model()
"""


def check_stack(train, loop, dtype):
    """The loop trains `model` for 8 steps. Returns the healthy run."""

    def script(broken):
        weights = "print([p.detach().double().sum().item() for p in model.parameters()])"
        header = f"BROKEN, BAD_STEP = {broken}, {BAD_STEP}"
        check = f"assert model.dtypes == {{torch.{dtype}}}, model.dtypes"
        return "\n".join([header, MODEL, textwrap.dedent(loop), check, weights])

    healthy = train(script(broken=False))
    assert healthy.findings == []
    assert [event["step"] for event in healthy.events("step")] == list(range(8))
    assert all(0.5 < event["loss"] < 3 for event in healthy.events("step"))
    assert healthy.stdout.splitlines()[-1] == train(script(False), None).stdout.splitlines()[-1]

    broken = train(script(broken=True))
    (found,) = broken.findings
    assert (found["kind"], found["step"]) == ("invalid-operation", BAD_STEP)
    assert found["line"] == broken.line_of("# origin")
    return healthy
