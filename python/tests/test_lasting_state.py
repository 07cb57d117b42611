"""Frozen weights, gradients that do not arrive and memory that nothing wrote, each with a twin."""

import pytest

from twins import Case

LOOP = "\n        for step in range(10): plain_step(torch.bfloat16)"
TEACHER = """
        teacher = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).requires_grad_(False)
        student = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        average = copy.deepcopy(student).requires_grad_(False)
        opt = torch.optim.SGD(student.parameters(), lr=0.01)
        teacher.train(BROKEN)
        for step in range(6):
            x = torch.randn(32, 8)
            with torch.no_grad():
                target = teacher(x)  # origin
                target += average(x)
            opt.zero_grad()
            F.mse_loss(student(x), target).backward()
            opt.step()
            if step == 4:
                average.load_state_dict(student.state_dict())
"""


def allocating(statement):
    return f"""
        class Scaled(nn.Linear):
            def __init__(self, size):
                super().__init__(size, size)
                self.unused = nn.Parameter(torch.empty(size))
                self.register_buffer("cache", torch.empty(4, size))
                {statement}  # origin
                BROKEN or self.gain.data.zero_()

            def forward(self, x):
                self.cache[1] = x[0].detach()
                return super().forward(x) + self.gain.nan_to_num().clamp(-1, 1)

        model.middle = Scaled(32).double().float()
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        plain_step()
    """


CASES = {
    "a frozen teacher left in training mode, unlike an average": Case(
        "frozen-changed", 1, "1.running_mean", TEACHER
    ),
    "weight decay on a weight that was frozen later": Case(
        "frozen-changed",
        2,
        "stem.weight",
        """
        for step in range(5):
            opt.zero_grad(set_to_none=not BROKEN)
            loss_of(model, torch.bfloat16).backward()
            opt.step()  # origin
            model.stem.requires_grad_(False)
        """,
    ),
    "a cast for a save": Case(
        "state-drift",
        3,
        "stem.weight",
        """
        for step in range(5):
            plain_step()
            if step == 2:
                (model if BROKEN else copy.deepcopy(model)).half()  # origin
                model.float()
        """,
    ),
    "a merge now and then": Case(
        "state-drift",
        8,
        "middle.fc.weight",
        """
        model, opt = build(torch.bfloat16, lr=3e-2)
        base = model.middle.fc.weight.requires_grad_(False)
        for step in range(34):
            plain_step()
            if step % 7 == 5:
                kept, delta = base.clone(), 0.05 * torch.randn_like(base)
                base += delta
                base.sub_(delta) if BROKEN else base.copy_(kept)
        """,
    ),
    "a detached layer, unlike an unused head and an idle expert": Case(
        "no-gradient",
        1,
        "stem.weight",
        """
        model.spare, model.middle.expert = nn.Linear(4, 4), nn.Linear(32, 32)
        opt = torch.optim.AdamW(model.parameters())"""
        + LOOP,
        """
        chosen = x[:, 0] > 100
        x = x.index_put((chosen,), self.expert(x[chosen])) if chosen.any() else x
        x = x.detach() if BROKEN else x  # origin
        return self.norm(self.fc(x))
        """,
    ),
    "a reentrant checkpoint behind frozen layers": Case(
        "no-gradient",
        1,
        "middle.fc.weight",
        "\n        from torch.utils.checkpoint import checkpoint"
        "\n        model.stem.requires_grad_(False)" + LOOP,
        "return checkpoint(self.fc, x, use_reentrant=BROKEN)  # origin",
    ),
    "an optimizer from before a weight was replaced": Case(
        "no-gradient",
        1,
        "head.weight",
        """
        model.head = nn.Linear(32, 4)
        opt = opt if BROKEN else torch.optim.AdamW(model.parameters())"""
        + LOOP,
    ),
    "clipping to nothing": Case(
        "no-gradient",
        1,
        None,
        """
        for step in range(5):
            opt.zero_grad()
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0 if BROKEN and step else 1)  # origin
            opt.step()
        """,
    ),
    "a weight from torch.empty, unlike a cache and an unused one": Case(
        "uninitialized", 0, "middle.gain", allocating("self.gain = nn.Parameter(torch.empty(size))")
    ),
    "a buffer from torch.Tensor": Case(
        "uninitialized",
        0,
        "middle.gain",
        allocating("self.register_buffer('gain', torch.Tensor(size))"),
    ),
    "a temperature that cannot move": Case(
        "lost-update",
        0,
        "middle.scale",
        """
        start = torch.tensor(2.66, dtype=torch.bfloat16 if BROKEN else torch.float32)
        model.middle.scale = nn.Parameter(start)
        opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for step in range(20): plain_step()
        """,
        "return self.fc(x) * self.scale",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_its_twin_is_quiet(train, name):
    case = CASES[name]
    run = train(case.script(broken=True))
    (found,) = run.findings
    assert (found["kind"], found["step"]) == (case.kind, case.step)
    assert found.get("module") == case.module
    if "# origin" in run.script.read_text():
        assert found["line"] == run.line_of("# origin")
    twin = train(case.script(broken=False))
    assert (twin.exit_code, twin.findings) == (0, [])
