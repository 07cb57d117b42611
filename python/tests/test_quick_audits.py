"""On a GPU, audits count NaN and Inf only where they have met some. This takes that path."""

AS_ON_A_GPU = """
    import tampering; tampering.read_layers_as_on_a_gpu()

    class Shift(nn.Module):
        def forward(self, x):
            return x + torch.tensor([0, 0, 0, last])

    model = nn.Sequential(nn.Linear(4, 4), Shift(), nn.Softmax(-1))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for last in {}:
        model(torch.randn(2, 4)).square().sum().backward()
        opt.step()
"""


def outputs_of_shift(run):
    return [event["layers"][2]["outputs"][0] for event in run.events("layers")]


def test_a_mask_is_counted_from_the_second_audit_on(train):
    run = train(AS_ON_A_GPU.format("[-torch.inf] * 3"))
    assert [output.get("inf") for output in outputs_of_shift(run)] == [None, 2, 2]
    assert run.findings == []


def test_a_fault_is_counted_at_once(train):
    run = train(AS_ON_A_GPU.format("[0.0, torch.nan]"))
    assert [output.get("nan") for output in outputs_of_shift(run)] == [0, 2]
