"""A job that is started again and again in one run folder, and what the report says of it."""

import json
import multiprocessing.connection
import os
import subprocess
import textwrap

import trainer
from trainer import FIXTURES, HANG_SECONDS, PRELUDE

CLI = FIXTURES.parents[1] / "dist" / "cli.js"

# A test replaces any of the functions. `trouble` is called at each point in the step.
LOOP = """
import datetime, os, signal, sys, time
import torch.distributed as dist
rank, ranks, attempt = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "ATTEMPT"))
STEPS, SAVE_EVERY, TIMEOUT = 20, 5, 100
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu", enabled=False)

def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)

def trouble(point, step):
    pass

def save(done):
    state = dict(model=model.state_dict(), opt=opt.state_dict(), scaler=scaler.state_dict())
    torch.save({**state, "step": done}, "../draft.pt")
    os.replace("../draft.pt", "../latest.pt")

def load():
    if not os.path.exists("../latest.pt"):
        return 0
    state = torch.load("../latest.pt")
    model.load_state_dict(state["model"])
    opt.load_state_dict(state["opt"])
    scaler.load_state_dict(state["scaler"])
    return state["step"]

#SETUP

trouble("start", 0)
step = load()
parallel = model
if ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"../store-{attempt}", ranks)
    store.set(str(rank), "")
    store.wait([str(other) for other in range(ranks)])  # so that TIMEOUT may be short
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    parallel = nn.parallel.DistributedDataParallel(model)
model[0].register_forward_hook(lambda *_: trouble("forward", step))
model[2].weight.register_hook(lambda _: trouble("backward", step))
opt.register_step_pre_hook(lambda *_: trouble("optimizer", step))
while step < STEPS:
    trouble("between", step)
    loss = parallel(torch.randn(8, 4)).square().mean()
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    step += 1
    if rank == 0 and step % SAVE_EVERY == 0:
        save(step)
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
"""


def loop(setup):
    return LOOP.replace("#SETUP", textwrap.dedent(setup))


def at(point, step, action, rank=0, attempts=(0,)):
    """The source of a `trouble` that does `action` there."""
    return (
        "\ndef trouble(point, step):\n"
        f"    if (point, step, rank) == {(point, step, rank)} and attempt in {attempts}:\n"
        f"        {action}  # trouble\n"
    )


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.run_dir = folder / "run"
        self.script = folder / "train.py"
        self.attempts = 0
        self.variables = ("RANK", "WORLD_SIZE")
        self.processes = []

    def start(self, source=None, ranks=1, flags=(), **more):
        if source:
            self.script.write_text(PRELUDE + textwrap.dedent(source))
        argv = ["--dir", str(self.run_dir), *flags, str(self.script)]
        self.processes = []
        for rank in range(ranks):
            variables = dict(zip(self.variables, (rank, ranks), strict=True))
            variables.update(ATTEMPT=self.attempts, **more)
            own = self.folder / f"attempt-{self.attempts}-{rank}"
            own.mkdir()
            arguments = (variables, own, self.script, argv)
            self.processes.append(trainer._context.Process(target=_rank, args=arguments))
            self.processes[-1].start()
        self.attempts += 1

    def finish(self):
        """As a launcher does, ends the other ranks when one fails. Returns the exit codes."""
        running = list(self.processes)
        while running:
            sentinels = [process.sentinel for process in running]
            assert multiprocessing.connection.wait(sentinels, HANG_SECONDS), self.stderr
            running = [process for process in running if process.exitcode is None]
            if any(process.exitcode for process in self.processes):
                for process in running:
                    process.terminate()
        assert "turned off" not in self.stderr, self.stderr
        return [process.exitcode for process in self.processes]

    def run(self, source=None, ranks=1, **variables):
        self.start(source, ranks, **variables)
        return self.finish()

    def kill(self):
        for process in self.processes:
            process.kill()

    @property
    def stderr(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("attempt-*/stderr")))

    def report(self):
        return report_of(self.run_dir)

    def incident(self):
        (only,) = self.report()["incidents"]
        return only

    def events(self, type):
        """Of the latest attempt's rank 0."""
        records = [
            [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            for path in self.run_dir.glob("rank0-*.ulpscope.jsonl")
        ]
        latest = max(records, key=lambda events: events[0]["time"])
        return [event for event in latest if event["type"] == type]

    def line_of(self, marker):
        lines = self.script.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if marker in line)


def report_of(run_dir, *flags):
    command = ["node", CLI, "report", run_dir, "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    assert "findings" in report, done.stdout
    return report


def gist(incident):
    return tuple(incident[key] for key in ("kind", "rank", "step", "lostSteps", "recovered"))


def _rank(variables, folder, script, argv):
    os.environ.update({name: str(value) for name, value in variables.items()})
    trainer._child(folder, script, argv)
