"""Jobs of several ranks over gloo on loopback, and their records."""

import json
import os
import subprocess
import sys
import textwrap

from trainer import HANG_SECONDS, PRELUDE, wait_for

SETUP = """
import contextlib, datetime, hashlib, os, time
import torch.distributed as dist, torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 13), nn.Linear(13, 8)

    def forward(self, x, gain):
        return x + self.down(F.gelu(self.up(x))) / gain  # origin

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(8, 3)

    def forward(self, x, gain=1.0):
        return self.head(self.second(self.first(x, 1.0), gain))

def fit(model, opt, steps, gain=lambda step: 1.0, before=lambda step: None):
    for step in steps:
        before(step)
        loss = model(torch.randn(4, 8), gain(step)).float().square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()

def shard(model, **options):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh
    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    for part in (model.first, model.second, model):
        fully_shard(part, **options)
    return model

def tell(model):
    values = [getattr(p, "_local_tensor", p).detach().flatten() for p in model.parameters()]
    digest = hashlib.sha256(torch.cat(values).float().numpy()).hexdigest()
    os.write(1, f"{dist.get_rank()} {digest} {torch.rand(1).item()}\\n".encode())
"""


def _worker(body, joining):
    lines = [
        "torch.set_num_threads(1)",
        f"dist.init_process_group('gloo', {joining})",
        "rank = dist.get_rank(); torch.manual_seed(0); model = Model(); torch.manual_seed(rank)",
        textwrap.dedent(body),
        # Freeing a gloo group with the GIL held now and then deadlocks, with or without the probe.
        "dist.barrier(); globals()['kept'] = dist.group.WORLD; dist.destroy_process_group()",
    ]
    return f"{SETUP}\ndef worker(rank=None):\n" + textwrap.indent("\n".join(lines), "    ")


def workers(body, count=2, method="fork", timeout=HANG_SECONDS):
    """A script that starts its own ranks. `body` is given `rank` and `model`."""
    joining = (
        f"init_method='file://' + os.path.abspath('store'), rank=rank, world_size={count}, "
        f"timeout=datetime.timedelta(seconds={timeout})"
    )
    start = f"mp.start_processes(worker, nprocs={count}, start_method={method!r})"
    return f"{_worker(body, joining)}\nif __name__ == '__main__':\n    {start}\n"


def torchrun(folder, body, *arguments):
    """Starts torchrun on a script with that body. The arguments go before the script's name."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(f"{PRELUDE}{_worker(body, '')}\nworker()\n")
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *arguments, "train.py"],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", "ULPSCOPE_DEBUG": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


class Record:
    def __init__(self, path):
        self.path = path
        self._events = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        self.start = self._events[0] if self._events else {}

    def events(self, type):
        return [event for event in self._events if event["type"] == type]

    @property
    def findings(self):
        return list({e["finding"]["id"]: e["finding"] for e in self.events("finding")}.values())

    @property
    def recoveries(self):
        """What each recovery was compared with, and the outcome."""
        told = (e for e in self.events("verification") if e["after"] != "routine")
        return [(event["against"], event["outcome"]) for event in told]

    @property
    def endpoint_file(self):
        path = self.path.with_name(self.path.name.replace(".ulpscope.jsonl", ".endpoint.json"))
        wait_for(path.exists)  # it is published after the record has begun
        return path


def records_of(folder):
    records = [Record(path) for path in folder.glob("*.ulpscope.jsonl")]
    return sorted((r for r in records if r.start), key=lambda r: (r.start["rank"], r.start["time"]))


def ranks_of(run):
    """The workers' records, in the order of their ranks."""
    return [record for record in records_of(run.run_dir) if "parent" in record.start]


def findings_of(run):
    return [finding for record in records_of(run.run_dir) for finding in record.findings]
