"""Decisions that a matrix product's rounding flips, where that product alone is at fault."""

import pytest

CODEBOOK = """
    encoder = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 8))
    codes = nn.Parameter(6 + 0.4 * torch.randn(32, 8))
    opt = torch.optim.Adam([*encoder.parameters(), codes])
    for step in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            z = encoder(torch.randn(128, 8)).float() + 6
        with torch.autocast("cpu", torch.bfloat16, enabled={}):
            distances = codes.square().sum(1) - 2 * z @ codes.T  # origin
        opt.zero_grad()
        F.mse_loss(codes[distances.argmin(1)], z).backward()
        opt.step()
"""
ROUTER = """
    body = nn.Sequential(nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32), nn.LayerNorm(32))
    model = nn.ModuleList([body, nn.Linear(32, {0}, bias=False), nn.Embedding({0}, 32)])
    opt = torch.optim.Adam(model.parameters())
    for step in range(5):
        x = torch.randn(128, 32)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model[1](body(x))
            weights, chosen = logits.float().softmax(-1).topk({1})
            loss = F.mse_loss((weights[..., None] * model[2](chosen)).sum(1), x)
        opt.zero_grad()
        loss.backward()
        opt.step()
"""


def test_a_codebooks_distances_under_autocast_are_blamed(train):
    run = train(CODEBOOK.format(True))
    [finding] = run.findings
    assert (finding["kind"], finding["line"]) == ("flipped-decisions", run.line_of("# origin"))
    assert train(CODEBOOK.format(False)).findings == []


@pytest.mark.parametrize(("experts", "chosen"), [(8, 2), (256, 8), (384, 64)])
def test_a_routers_near_ties_are_quiet(train, experts, chosen):
    run = train(ROUTER.format(experts, chosen))
    assert run.events("profile")
    assert run.findings == []
