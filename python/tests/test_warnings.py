"""A warning has the line that it has without the probe, and meets the script's filters there."""

import json

SCRIPT = """
    import json, os, sys, warnings
    torch.set_warn_always(True)
    seen = []
    def show(message, category, file, line, *_):
        seen.append([str(message)[:30], category.__name__, os.path.basename(file), line])
    warnings.showwarning = show

    def warns(x):
        torch.tensor(x)  # from C++
        torch.tensor(x)  # the same text on another line
        F.mse_loss(x[:, :1], x[:, 0])  # from Python, for its caller
        nn.MSELoss()(x[:, :1], x[:, 0])
        F.softmax(x)
        torch.range(0, 2)

    class Model(nn.Linear):
        def forward(self, x):
            warns(x)
            return super().forward(x)

    def steps():
        warns(torch.ones(3, 4))  # The first time, this is the script's setup.
        model = Model(4, 4)
        opt = torch.optim.SGD([*model.parameters(), model.bias], lr=0.1)
        for _ in range(3):
            output = model(torch.ones(3, 4))
            warns(output.detach())
            output.sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            nn.utils.clip_grad_norm_((it for it in ()), 1.0)
            warns(output.detach())
            opt.step()
            warns(output.detach())

    results = {}
    for name, filters in {
        "usual": [],
        "default": [("default", {})],
        "always": [("always", {})],
        "once": [("once", {})],
        "ignored here": [("ignore", {"module": "__main__"})],
        "only here": [("ignore", {}), ("default", {"module": "__main__"})],
        "allowed here": [("error", {}), ("ignore", {"module": "__main__|torch"})],
        "an error here": [("error", {"module": "__main__"})],
    }.items():
        with warnings.catch_warnings():
            for action, where in filters:
                warnings.filterwarnings(action, **where)
            try:
                steps()
            except UserWarning as error:
                seen.append(["raised", str(error)[:30]])
        results[name], seen[:] = seen.copy(), []
    print(json.dumps(results))
"""


def test_warnings_and_filters_are_as_without_the_probe(train):
    probed = train(SCRIPT, ["--profile-at", "1"])
    plain = json.loads(train(SCRIPT, None).stdout)
    assert json.loads(probed.stdout) == plain
    assert probed.events("profile") and not probed.events("gap")
    assert probed.line_of("on another line") in [it[3] for it in plain["only here"]]
    assert plain["allowed here"] == [] and plain["an error here"][0][0] == "raised"
    assert len(plain["always"]) > 5 * len(plain["default"])
