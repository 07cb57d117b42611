"""NaN and Inf that do no harm."""

import pytest

from origins import script

HARMLESS = {
    "NaN marks missing inputs": script(
        loop="""
        x[0, 0] = torch.nan
        F.cross_entropy(model(x), y).backward()
        opt.step()
    """
    ).replace("self.stem(x)", "self.stem(x.nan_to_num())"),
    "a parameter holds -inf on purpose": script(
        "return (self.fc(x) + self.forbidden).softmax(-1)",
        setup="""
        model.middle.forbidden = nn.Parameter(torch.tensor([-torch.inf] + [0.0] * 7))
        opt.add_param_group({"params": [model.middle.forbidden]})
        """,
    ),
    "gradients whose squares overflow": script(
        loop="""
        (F.cross_entropy(model(x), y) * 1e25).backward()
        opt.step()
    """
    ).replace("AdamW(model.parameters(), lr=1e-3)", "SGD(model.parameters(), lr=1e-30)"),
    "a scaler that settles below 1": script(
        setup="scaler = torch.amp.GradScaler('cpu', init_scale=0.5)",
        loop="""
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x), y) * 5e6
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        assert step or scaler.get_scale() < 0.5
        """,
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(train, name):
    assert train(HARMLESS[name]).findings == []
