"""An fp8 check leaves a CPU trainer's peak memory as it was, also on the steps after it."""

from test_sensitivity import ask_of_step_2, effects

SCRIPT = """
    import os, re, time
    model = nn.Sequential(nn.Embedding(36000, 256))
    for _ in range(6):
        model.extend([nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)])
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(14):
        if step == 6:
            open("before.pt", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.01)
        optimizer.zero_grad()
        model(torch.randint(36000, (1024,))).square().mean().backward()
        optimizer.step()
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_the_peak_stays_within_five_percent(start):
    trainer = start(SCRIPT)
    (result,) = ask_of_step_2(trainer, effects())
    peaks = list(map(int, trainer.finish().stdout.split()))
    assert len(result["layers"]) == 12 and not result["exceededPeak"]
    assert peaks[-1] <= 1.05 * peaks[5], peaks
