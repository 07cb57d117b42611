"""Measurements and profiles take little host memory, whatever state the heap is in."""

import ctypes
import json
import math
import subprocess
import sys

import pytest
import torch

from ulpscope.observe.gradient_shares import norm_of
from ulpscope.observe.measure import Reading, nearest_zero
from ulpscope.observe.vitals import norms

# Each measurement runs in forks of its own, with more or fewer of the heap's small gaps filled.
MEASUREMENTS = r"""
import json, math, os, re, torch
from ulpscope.observe.fingerprint import fingerprints
from ulpscope.observe.gradient_shares import norm_of
from ulpscope.observe.measure import Reading, nearest_zero
from ulpscope.observe.vitals import norms
from ulpscope.spikes.weights import adam_update

torch.set_num_threads(1)
torch.empty(30 << 20, dtype=torch.uint8)  # Once it is freed, glibc maps no smaller block.
table = torch.ones(8192, 4096, dtype=torch.bfloat16)
layers = list(table.view(-1, 512, 512))
broken, narrow = table.clone(), table.to(torch.float8_e4m3fn)
broken[:, 0] = math.nan
adam = torch.optim.Adam([table])
adam.state[table] = {"step": 1, "exp_avg": table, "exp_avg_sq": table}
works = {
    "norms of a table": lambda: norms([table]),
    "norms of layers": lambda: norms(layers),
    "norm of a table": lambda: norm_of(table),
    "norm of each layer": lambda: list(map(norm_of, layers)),
    "nearest zero": lambda: nearest_zero(table),
    "counts": lambda: Reading(broken, thorough=True),
    "range of float8": lambda: Reading(narrow),
    "fingerprint of a table": lambda: fingerprints({0: table}),
    "fingerprints of layers": lambda: fingerprints(dict(enumerate(layers))),
    "Adam's update": lambda: adam_update(adam, adam.param_groups[0], table),
}
peak = lambda: int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) >> 10
for name, work in works.items():
    for count in (0, 3000, 30000):
        if not os.fork():
            fillers = [torch.empty(()) for _ in range(count)]
            before = peak()
            work()
            print(json.dumps([name, peak() - before]), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_temporaries_of_pieces_do_not_add_up():
    done = subprocess.run([sys.executable, "-c", MEASUREMENTS], capture_output=True, text=True)
    added = list(map(json.loads, done.stdout.splitlines()))
    assert len(added) == 30, done.stderr
    # In MiB. The values take 64, and a float32 copy would take 128.
    assert [it for it in added if it[1] > 40] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pieces_that_share_a_buffer_keep_their_own_values(dtype):
    values = torch.arange(1, 9, dtype=dtype).view(8, 1, 1).expand(8, 300, 400).contiguous()
    exact = math.sqrt(204 * 300 * 400)
    with torch.inference_mode():
        assert float(norm_of(values)) == pytest.approx(exact, rel=1e-3)
    for view in (values, values.permute(2, 0, 1), values.clone().requires_grad_()):
        assert float(norms([view])[0].norm()) == pytest.approx(exact, rel=1e-3)
    each = [float(it) for it in norms(list(values))[0]]
    assert each == pytest.approx([n * math.sqrt(300 * 400) for n in range(1, 9)], rel=1e-3)
    assert float(nearest_zero(-values.flip(0))) == 1
    values[0, 0, 0], values[7, 0, :2] = math.nan, math.inf
    assert Reading(values, thorough=True).numbers[2:] == [1, 8, 1, 2]
    assert Reading(values[1:7].to(torch.float8_e4m3fn)).numbers == [2, 7]


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc"
)
def test_a_profile_does_not_grow_the_heap_that_later_steps_spread_over(train):
    script = """
    import tampering
    sizes = tampering.watch_heap_size()
    torch.ones(60 << 20)  # an earlier peak, which leaves the profile room
    torch.empty(30 << 20, dtype=torch.uint8)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))).bfloat16()
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(2):
        opt.zero_grad()
        model(torch.randn(2, 1024).bfloat16()).float().square().mean().backward()
        opt.step()
    print((max(sizes) - sizes[0]) >> 20)
    """
    run = train(script, ["--profile-at", "1", "--no-audits"])
    assert [it["faithful"] for it in run.events("profile")] == [True]
    assert int(run.stdout) < 8  # MiB. One set of float32 gradients takes 24.


def test_a_micro_batch_leaves_no_storage_object_for_each_freed_tensor(train):
    """Each one would keep malloc from reusing the tensor's memory."""
    script = """
    import gc
    from torch.multiprocessing.reductions import StorageWeakRef
    model = nn.Linear(8, 8)
    opt = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(3):
        for _ in range(40):
            model(torch.randn(2, 8)).tanh().square().mean().backward()
        gc.collect()
        count = sum(type(it) is StorageWeakRef and it.expired() for it in gc.get_objects())
        opt.step()
    print(count)
    """
    assert int(train(script, ["--no-audits"]).stdout) < 20
