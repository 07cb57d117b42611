"""What it costs a trainer with very short steps when its full record is thinned."""

import statistics
import tempfile
import time

import torch

from ulpscope.link.events import EventLog
from ulpscope.link.folder import RunFolder
from ulpscope.link.quota import Quota
from ulpscope.link.record import Record

torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

with tempfile.TemporaryDirectory() as scratch:
    folder = RunFolder(scratch, "train.py", 0)
    record = Record(folder)
    record.open()
    log = EventLog(record)
    log.emit("start")

    def record_step() -> None:
        log.emit("step", step=log.next, loss=2.7182817459106445, gradNorm=1.4142135623730951)

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        model(torch.ones(32, 64)).square().mean().backward()
        optimizer.step()
        record_step()
        return 1e3 * (time.perf_counter() - began)

    while (size := folder.record.stat().st_size) < 2 * Quota().bytes:
        for _ in range(1000):
            record_step()
    usual = [step() for _ in range(3000)]
    began, meanwhile = time.perf_counter(), []
    record.tick()
    while folder.record.stat().st_size >= size:
        meanwhile += [step() for _ in range(100)]
    seconds, left = time.perf_counter() - began, folder.record.stat().st_size

print(f"{size / 1e6:.0f} MB of steps became {left / 1e6:.0f} MB in {seconds:.1f} s.")
print(f"{'A step, in ms':20}{'mean':>8}{'99%':>8}{'longest':>9}")
for name, times in (("Without thinning", usual), ("During thinning", meanwhile)):
    mean, rare = statistics.mean(times), statistics.quantiles(times, n=100)[-1]
    print(f"{name:20}{mean:8.2f}{rare:8.2f}{max(times):9.2f}")
