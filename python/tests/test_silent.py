"""Each silent fault, on the line marked `# origin`, beside a twin that differs only by the fix."""

import pytest

from twins import Case

BF16_LOOP = "for step in range(5): plain_step(torch.bfloat16)"


def resume(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    return f"""
for step in range(20):
    if step == 10:
        parts = dict(model=model, opt=opt, scaler=scaler)
        torch.save({{name: part.state_dict() for name, part in parts.items()}}, "last.pt")
        saved = torch.load("last.pt")
{body}    scaled_step() if model.stem.weight.dtype == torch.float32 else plain_step()
"""


CASES = {
    "a sum of squares hidden by a division": Case(
        "hidden-overflow",
        7,
        "middle",
        middle="""
        x = self.fc(x) * (200 if step >= 7 else 1)
        x = x if BROKEN else x.float()
        energy = (x * x).sum(-1, keepdim=True)  # origin
        return x / energy.sqrt()
        """,
    ),
    "an overflow hidden by nan_to_num, beside a sigmoid that may overflow": Case(
        "hidden-overflow",
        0,
        "middle",
        middle="""
        x = x + (1 / (1 + (x.detach() * 100).exp())).to(x.dtype)
        gate = x.detach() * (6e4 if BROKEN else 1)  # origin
        return self.fc(x) + gate.nan_to_num().tanh()
        """,
    ),
    "an overflow hidden in the loss code": Case(
        "hidden-overflow",
        0,
        None,
        loop="""
        for step in range(3):
            out = model(torch.randn(64, 8))
            big = (out.detach() * 1000).to(torch.float16 if BROKEN else torch.float32)
            squares = big * big  # origin
            (out * squares.mean().rsqrt()).sum().backward()
            opt.step()
        """,
    ),
    "positions made in bf16": Case(
        "integer-collision",
        0,
        "middle",
        BF16_LOOP,
        """
        positions = torch.arange(1024, dtype=x.dtype if BROKEN else torch.float32)  # origin
        return self.fc(x) + positions.sin().mean()
        """,
    ),
    "positions cast by autocast": Case(
        "integer-collision",
        0,
        "middle",
        BF16_LOOP,
        """
        positions = torch.arange(600 if BROKEN else 256).float()[None]
        angles = torch.rand(4, 1) @ positions  # origin
        return self.fc(x) + angles.sin().mean()
        """,
    ),
    "time steps, but not lengths": Case(
        "integer-collision",
        0,
        "middle",
        BF16_LOOP,
        """
        lengths = (torch.rand(256, 900) < torch.rand(256, 1)).sum(-1).to(x.dtype)
        times = torch.randint(1000, (256,)).to(x.dtype if BROKEN else torch.float32)  # origin
        return self.fc(x) + (times.mean() + lengths.mean()) / 1000
        """,
    ),
    "updates lost in bf16, though not in a warm-up": Case(
        "lost-update",
        0,
        "middle.norm.weight",
        """
        model, opt = build(torch.bfloat16, lr=6e-4 if BROKEN else 3e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: BROKEN or min(n / 40, 1) ** 4)
        for step in range(70):
            opt.zero_grad()
            loss_of(model).backward()
            opt.step()  # origin
            schedule.step()
        """,
    ),
    "an EMA by mul and add": Case(
        "lost-ema-update",
        0,
        None,
        """
        ema = copy.deepcopy(model).to(torch.bfloat16 if BROKEN else torch.float32)
        for step in range(5):
            plain_step()
            with torch.no_grad():
                for average, weight in zip(ema.parameters(), model.parameters()):
                    average.mul_(0.999).add_(weight, alpha=0.001)  # origin
        """,
    ),
    "an EMA by torch's own helper": Case(
        "lost-ema-update",
        1,
        None,
        """
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
        model, opt = build(torch.bfloat16, lr=3e-2)
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9999 if BROKEN else 0.95))
        for step in range(5):
            plain_step()
            ema.update_parameters(model)  # origin
        """,
    ),
    "many micro-batches in bf16": Case(
        "narrow-accumulation",
        0,
        ...,
        """
        model, opt = build(torch.bfloat16 if BROKEN else torch.float32)
        for step in range(2):
            opt.zero_grad()
            for _ in range(256):
                loss_of(model, rows=4).backward()  # origin
            opt.step()
        """,
    ),
    "a few micro-batches in bf16 are fine": Case(
        "narrow-accumulation",
        0,
        ...,
        """
        model, opt = build(torch.bfloat16)
        for _ in range(256 if BROKEN else 8):
            loss_of(model, rows=4).backward()  # origin
        opt.step()
        """,
    ),
    "an eps in forward": Case(
        "flushed-eps",
        0,
        "middle",
        middle="""
        floor = x.detach().relu() + (1e-12 if BROKEN else 1e-4)  # origin
        return self.fc(x) + floor
        """,
    ),
    "an eps in the optimizer, before any NaN": Case(
        "flushed-eps",
        0,
        "weight",
        """
        model = nn.Linear(8, 4, bias=False).half()
        opt = torch.optim.Adam(model.parameters(), eps=1e-8 if BROKEN else 1e-4)
        for step in range(3):
            model(torch.ones(8).half()).sum().backward()
            opt.step()  # origin
        """,
    ),
    "clipping by value before unscale, unless the limit is scaled too": Case(
        "clip-before-unscale",
        0,
        None,
        """
        for step in range(3):
            opt.zero_grad()
            scaler.scale(loss_of(model, torch.float16)).backward()
            limit = 0.5 if BROKEN else 0.5 * scaler.get_scale()
            nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
            nn.utils.clip_grad_value_(model.parameters(), limit)  # origin
            scaler.step(opt)
            scaler.update()
        """,
    ),
    "gradients underflowing without a scaler": Case(
        "gradient-underflow",
        0,
        "head",
        """
        scaler = torch.amp.GradScaler("cpu", enabled=not BROKEN)
        for step in range(6):
            opt.zero_grad()
            scaler.scale(loss_of(model, torch.float16) * 1e-5).backward()  # origin
            scaler.step(opt)
            scaler.update()
        """,
    ),
    "the loss scale collapses": Case(
        "loss-scale-collapse",
        None,
        None,
        """
        for step in range(40):
            opt.zero_grad()
            loss = loss_of(model, torch.float16) * (1e14 if BROKEN else 1e6)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        """,
    ),
    "one skip that no scale cures": Case(
        "singular-gradient",
        6,
        "middle",
        middle="return self.fc((x.abs() * (0 if BROKEN and step == 6 else 1)).sqrt())  # origin",
    ),
    "the loop inside autocast": Case(
        "stale-autocast-cache",
        1,
        "stem.bias",
        """
        def one_step():
            opt.zero_grad()
            loss_of(model, torch.bfloat16).backward()
            opt.step()  # origin

        for _ in range(1 if BROKEN else 4):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                for _ in range(4 if BROKEN else 1):
                    one_step()
        """,
    ),
    "an fp8 cast that flushes": Case(
        "fp8-range",
        0,
        "middle",
        BF16_LOOP,
        """
        small = x.detach().float() * 1e-3
        scale = 1 if BROKEN else 448 / small.abs().max()
        return self.fc(x) + (small * scale).to(torch.float8_e4m3fn).float() / scale  # origin
        """,
    ),
    "an fp8 cast that saturates, unlike blocks scaled to the limit": Case(
        "fp8-range",
        0,
        "middle",
        BF16_LOOP,
        """
        blocks = x.detach().float().reshape(-1, 16)
        scale = 2000 if BROKEN else 448 / blocks.abs().amax(-1, keepdim=True)
        codes = (blocks * scale).clamp(-448, 448).to(torch.float8_e4m3fn)  # origin
        return self.fc(x) + (codes.float() / scale).reshape(x.shape)
        """,
    ),
    "a layer that keeps growing, unlike one that levels off": Case(
        "low-headroom",
        None,
        "middle.fc",
        """
        opt = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(60):
            scaled_step()
        """,
        """
        gain = 2 ** (step / 12 + 10.2) if BROKEN else 25_000 * (1 - 0.8 * 0.7**step)
        return self.norm(self.fc(x.sign() * gain / 1.5).float())  # origin
        """,
    ),
    "a resume in a narrower dtype": Case(
        "resume-dtype",
        10,
        "stem.weight",
        resume(
            "model.load_state_dict(saved['model'])",
            "model.to(torch.bfloat16 if BROKEN else torch.float32)  # origin",
            "opt.load_state_dict(saved['opt'])",
        ),
    ),
    "a resume without the optimizer's state": Case(
        "resume-without-state",
        10,
        None,
        resume(
            "model, opt = build()",
            "model.load_state_dict(saved['model'])  # origin",
            "BROKEN or opt.load_state_dict(saved['opt'])",
        ),
    ),
    "a resume without the scaler's": Case(
        "resume-loss-scale",
        10,
        None,
        resume(
            "scaler = torch.amp.GradScaler('cpu')",
            "opt.load_state_dict(saved['opt'])  # origin",
            "BROKEN or scaler.load_state_dict(saved['scaler'])",
        ),
    ),
    "a resume from moments that were flushed elsewhere": Case(
        "flushed-optimizer-state",
        10,
        "middle.fc.weight",
        resume(
            "import shutil; shutil.rmtree('run/fingerprints')  # as if another job had saved it",
            "for state in saved['opt']['state'].values():",
            "    moment = state['exp_avg_sq'].numpy() / 100",
            "    state['exp_avg_sq'] = torch.tensor(moment.astype('f2' if BROKEN else 'f4'))",
            "opt.load_state_dict(saved['opt'])  # origin",
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found(train, name):
    case = CASES[name]
    run = train(case.script(broken=True))
    (found,) = run.findings
    assert found["kind"] == case.kind
    assert found["severity"] != "info"
    assert case.step in (None, found["step"])
    assert case.module in (..., found.get("module"))
    if "# origin" in run.script.read_text():
        assert found["line"] == run.line_of("# origin")


@pytest.mark.parametrize("name", CASES)
def test_its_twin_is_healthy(train, name):
    assert train(CASES[name].script(broken=False)).findings == []


def test_an_overflow_takes_the_place_of_its_warning(train):
    case = CASES["a layer that keeps growing, unlike one that levels off"]
    run = train(case.script(broken=True).replace("range(60)", "range(70)"))
    (found,) = run.findings
    assert found["kind"] == "overflow"
    assert "was heading for overflow" in found["consequences"][-1]
    assert run.events("finding")[0]["finding"]["kind"] == "low-headroom"
