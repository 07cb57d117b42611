"""A record stays within its allowance, and tells the same story when it has been thinned."""

import errno
import json
import os
import random
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

import trainer
from attempts import Job, at, gist, loop, report_of
from editor import Editor
from ulpscope.link import events, thinner
from ulpscope.link.debugger import Debugger
from ulpscope.link.folder import RunFolder
from ulpscope.link.pacing import StepPace
from ulpscope.link.quota import Quota
from ulpscope.link.record import Record
from ulpscope.link.server import Server

ALLOWANCE = 40_000
FINDING = {"id": 0, "kind": "overflow", "severity": "error", "message": "It is.", "fix": "Don't."}
PLACE = {
    "format": 1,
    "host": socket.gethostname(),
    "script": "train.py",
    "cwd": "/",
    "versions": {},
}


@pytest.fixture(autouse=True)
def no_trainer_to_make_way_for(monkeypatch):
    monkeypatch.setattr(thinner, "_WORK_SECONDS", 0.1)


class Writer:
    """One process's record, on a clock of its own."""

    def __init__(self, folder, rank=0, ranks=1, time=0.0, quota=ALLOWANCE):
        self.folder = RunFolder(folder, "train.py", rank)
        self.record = Record(self.folder)
        self.record.open(Quota(quota))
        self.log = events.EventLog(self.record)
        self.time = 1e9 + time
        place = {**PLACE, "pid": os.getpid()}
        self.emit("start", process=self.folder.process, rank=rank, worldSize=ranks, **place)

    def emit(self, type, **fields):
        self.log.emit(type, time=round(self.time, 3), **fields)

    def train(self, steps, late=None, rank=0):
        """Rank 1 is late by 0.4 s between the steps that are in `late`."""
        for step in steps:
            lag = 0.4 * (step in (late or ()))
            self.time += 0.3 + lag + step * 7 % 11 / 1000
            self.emit("step", step=step, loss=1 / (1 + step), skipped=step % 997 == 500 or None)
            if step % 10 == 0:
                self.emit("layers", step=step, model="Net", layers=[{"module": "x" * 300}])
            if step % 8 == 0 and late is not None:
                phases = {"between": lag * rank, "forward": 0.1, "backward": 0.2 + lag * (1 - rank)}
                self.emit("pace", step=step, steps=8, optimizer=0, **phases)

    def thin(self):
        self.record.thinner.thin()

    def events(self, *types):
        lines = self.folder.record.read_text().splitlines()
        return [it for it in map(json.loads, lines) if not types or it["type"] in types]

    def steps(self, type="step"):
        return [event["step"] for event in self.events(type)]


def test_old_metrics_are_thinned_and_the_latest_are_whole(tmp_path):
    writer = Writer(tmp_path)
    sizes = []
    for first in range(0, 20_000, 500):
        writer.train(range(first, first + 500))
        writer.thin()
        sizes.append(writer.folder.record.stat().st_size)
    assert max(sizes) < ALLOWANCE + 64 * 100  # and the first steps, which always stay
    steps = writer.steps()
    assert steps[-100:] == list(range(19_900, 20_000))
    assert {*range(0, 20_000, 512), *range(500, 20_000, 997)} <= set(steps)
    assert (writer.steps("layers")[0], writer.steps("layers")[-2:]) == (0, [19_980, 19_990])
    assert writer.events("start")[0]["thinned"] == 40
    assert sorted(os.listdir(tmp_path)) == [
        f"{writer.folder.process}.{it}" for it in ("pulse", "ulpscope.jsonl")
    ]


def test_only_metrics_go_and_none_that_belongs_to_a_finding(tmp_path):
    writer = Writer(tmp_path, quota=0)
    writer.train(range(1001))
    writer.emit("finding", finding={**FINDING, "step": 777})
    writer.emit("from a later release", step=5)
    writer.train(range(1001, 3000))
    writer.emit("finding", finding={**FINDING, "step": 777, "count": 2})
    writer.train(range(3000, 4000))
    others = [it for it in writer.events()[1:] if it["type"] not in ("step", "layers")]
    writer.thin()
    assert [it for it in writer.events()[1:] if it["type"] not in ("step", "layers")] == others
    assert writer.steps() == [*range(64), 777, *range(936, 1065), 3999]
    assert writer.steps("layers") == [1000, 3990]


@pytest.mark.parametrize("seed", range(2))
def test_incidents_and_goodput_are_the_same_after_thinning(tmp_path, seed):
    chance = random.Random(seed)
    saved, back, rolled, killed = sorted(chance.sample(range(1000, 6000, 301), 4))
    late = {*range(chance.randrange(100, 200), 800), *range(7000, chance.randrange(7100, 7900))}
    writers = []
    for rank in range(2):
        first, second = (Writer(tmp_path / "thin", rank, 2, time, 200_000) for time in (0, 9000))
        for begin, end in ((0, saved), (saved, back), (back, rolled)):
            first.train(range(begin, end), late, rank)
            first.emit("checkpoint", action="save", path=f"/{end}.pt", step=end)
        first.time += 20
        first.emit("restore", source="file", step=back, loadedAt=first.time, **{"from": rolled})
        first.train(range(back, killed), late, rank)
        first.emit(
            "failure", kind=("peer", "exception")[rank], error="E", step=killed, phase="forward"
        )
        first.emit("end", steps=killed, exitCode=1)
        second.emit("restore", source="file", step=saved, loadedAt=second.time)
        second.train(range(saved, 9000), late, rank)
        second.emit("end", steps=9000, exitCode=0)
        writers += [first, second]
    shutil.copytree(tmp_path / "thin", tmp_path / "whole")
    for writer in writers:
        before = writer.folder.record.stat().st_size
        writer.thin()
        assert writer.folder.record.stat().st_size < before / 2

    thin, whole = (report_of(tmp_path / name) for name in ("thin", "whole"))
    kinds = [incident["kind"] for incident in whole["incidents"]]
    assert kinds == ["straggler", "rollback", "exception", "straggler"]
    for ours, theirs in zip(thin["incidents"], whole["incidents"], strict=True):
        assert ours == {**theirs, "downtimeSeconds": pytest.approx(theirs["downtimeSeconds"])}
    assert thin["goodput"] == pytest.approx(whole["goodput"])


def test_what_is_written_meanwhile_is_kept(tmp_path, monkeypatch):
    writer = Writer(tmp_path)
    writer.train(range(2000))
    more = iter(range(2000, 3000))

    def and_a_step(original):
        return lambda *args: (original(*args), writer.train([next(more)]))

    for owner, name in ((os, "fsync"), (shutil, "copyfileobj"), (Path, "replace")):
        monkeypatch.setattr(owner, name, and_a_step(getattr(owner, name)))
    writer.thin()
    assert writer.steps()[-6:] == list(range(1998, next(more)))


def _killed_in(folder, name):
    writer = Writer(folder)
    writer.record.heartbeat.beat(time.time(), 0, "start", 0)
    writer.train(range(2000))
    original = getattr(os, name)

    def die(*args):
        writer.train([2000])
        if name == "replace":
            original(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(os, name, die)
    Path.replace = lambda *paths: os.replace(*paths)
    writer.thin()


@pytest.mark.parametrize("name", ["fsync", "replace"])
def test_a_kill_in_the_middle_loses_no_step(tmp_path, name):
    process = trainer._context.Process(target=_killed_in, args=(tmp_path, name))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    report = report_of(tmp_path)
    assert (report["problems"], report["processes"][0]["lastStep"]) == ([], 2000)


@pytest.mark.parametrize(
    ("owner", "name", "code"), [(os, "fsync", errno.ENOSPC), (Path, "replace", errno.EACCES)]
)
def test_a_record_that_cannot_be_thinned_stops_growing(tmp_path, monkeypatch, owner, name, code):
    """As on a full disk, and on Windows while another program has it open."""
    for constant in ("_SLACK_BYTES", "_RETRY_SECONDS", "_RENAME_SECONDS"):
        monkeypatch.setattr(thinner, constant, 0)
    writer = Writer(tmp_path)
    pace = StepPace(writer.log)

    def train(steps):
        for step in steps:
            pace.record(is_healthy=True, force=False, step=step, loss=1.0)
            if step % 500 == 499:
                writer.record.tick()
                writer.record.thinner._thread and writer.record.thinner._thread.join()

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as broken:
        broken.setattr(owner, name, refuse)
        train(range(5000))
    assert writer.folder.record.stat().st_size < 2 * ALLOWANCE + 500
    assert (writer.record.thinner.error, list(tmp_path.glob("*.tmp"))) == (os.strerror(code), [])
    writer.emit("finding", finding=FINDING)
    assert writer.steps()[-64:] == list(range(5000 - 64, 5000))
    train(range(5000, 6000))
    assert writer.steps()[-100:] == list(range(5900, 6000))


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_socket_gives_each_event_once_across_a_thinning(tmp_path, monkeypatch, is_relayed):
    monkeypatch.setattr(events, "_RECENT_BYTES", 20_000)
    writer = Writer(tmp_path)
    host = Writer(tmp_path, rank=1) if is_relayed else writer
    server = Server(host.log, Debugger(host.log), host.folder.process)
    server.folder = tmp_path

    def subscribe(start):
        editor = Editor(f"{server.url}/{writer.folder.process}", server.token)
        editor.call("hello", protocol=1)
        editor.call("subscribe", **{"from": start})
        return editor

    writer.train(range(1000))
    follower = subscribe(0)
    follower.next_event("step", step=999)
    writer.emit("finding", finding=FINDING)
    writer.train(range(1000, 3000))
    writer.thin()
    writer.train(range(3000, 3010))
    recorded = {event["seq"] for event in writer.events()}
    for editor, start in ((follower, 0), (subscribe(777), 777)):
        editor.next_event("step", step=3009)
        numbers = [event["seq"] for event in editor.events]
        assert numbers == sorted(set(numbers))
        assert numbers[0] >= start
        assert {seq for seq in recorded if seq >= start} <= set(numbers)
    server.close()


def test_a_real_run_thins_its_record_as_it_trains(tmp_path):
    setup = """
import tampering
tampering.record().quota.bytes = 8000
STEPS, SAVE_EVERY = 302, 111
def wait():
    tampering.wait_until_recorded('"thinned"')
"""
    job = Job(tmp_path)
    job.run(loop(setup + at("between", 300, "wait(); kill()")))
    assert len(job.events("step")) < 300
    assert job.events("step")[-1]["step"] == 299
    job.run()
    assert gist(job.incident()) == ("killed", 0, 300, 300 - 222, True)
