"""Copies to rank 0, through the store, the records of ranks that cannot see its folder."""

import contextlib
import itertools
import json
import re
import threading
import time
from typing import Any

from ..core.clock import now
from ..link.events import EventLog, encode
from ..link.folder import RECORD_SUFFIX, RunFolder
from ..link.quota import Quota
from ..link.thinner import Thinner
from ..link.thinning import is_metric
from .groups import PeerGroup
from .stores import TcpStore

_BATCH_BYTES = 1 << 20  # the store refuses a value past 8 MiB
_SEND_SECONDS = 1.0
_LOST_SECONDS = 5.0  # after which a numbered batch that has not come never will
_LAST_SECONDS = 5.0
_PROCESS = re.compile(r"rank\d+-[0-9a-f]+")
_CUT_SHORT = "Rank 0 left the job first, so the rest of this rank's record is only on its own host."


class Sender:
    def __init__(self, group: PeerGroup, store: TcpStore, folder: RunFolder, log: EventLog) -> None:
        self._group = group
        self._store = store
        self._folder = folder
        self._log = log
        self._is_needed: bool | None = None
        self._cursor = 0
        self._sent_at = 0.0
        self._number = 0  # of the last batch

    def poll(self) -> None:
        interval = max(_SEND_SECONDS, 10 * self._group.poll_seconds)
        is_due = time.monotonic() - self._sent_at > interval
        if is_due and self._is_wanted() and self._cursor < self._log.next:
            self._sent_at = time.monotonic()
            # One batch at a time, so that the store holds a bounded amount.
            if not self._number or self._store.get(f"batch-{self._number}") is None:
                self._send()

    def finish(self, steps: int, *, failed: bool) -> None:
        if self._is_wanted():
            while self._cursor < self._log.next:
                self._send()
            ending = [] if failed else [_event("end", self._cursor, now(), steps=steps)]
            self._put(ending, is_last=True)
        self._group.arrive("mirrored")

    def _is_wanted(self) -> bool:
        if self._is_needed is None and (record := self._store.get("collector")):
            self._is_needed = not (self._folder.path / f"{record}{RECORD_SUFFIX}").exists()
        return bool(self._is_needed)

    def _send(self) -> None:
        lines, stop = self._log.since(self._cursor)
        batch, size = [], 0
        for line in lines:
            batch.append(line)
            if (size := size + len(line)) > _BATCH_BYTES:
                stop = json.loads(line)["seq"] + 1
                break
        self._cursor = stop
        self._put([line for line in batch if len(line) < 4 * _BATCH_BYTES], is_last=False)

    def _put(self, lines: list[str], *, is_last: bool) -> None:
        self._number = self._store.take_number("batches")
        self._store.put(f"batch-{self._number}", [self._folder.process, lines, is_last])


class Collector:
    def __init__(self, group: PeerGroup, store: TcpStore, folder: RunFolder) -> None:
        self._group = group
        self._store = store
        self._folder = folder
        self._next = 1
        self._missed_since: float | None = None
        self._open: dict[str, str] = {}  # by process: its last line
        self._thinners: dict[str, Thinner] = {}  # by process
        self._writing = threading.Lock()
        store.put("collector", folder.process)

    def poll(self) -> None:
        for number in itertools.count(self._next):
            self._next, batch = number, self._store.get(f"batch-{number}")
            if batch is None and not self._is_lost(number):
                return
            self._missed_since = None
            if batch:
                self._store.remove(f"batch-{number}")
                self._write(*batch)

    def finish(self, steps: int, *, failed: bool) -> None:
        self._group.wait_at("mirrored", timeout=0 if failed else _LAST_SECONDS)
        self.poll()
        for thinner in self._thinners.values():
            thinner.stop()
        # Ends open records, or their ranks would look killed. After a failure, they may have been.
        for process, line in [] if failed else list(self._open.items()):
            last = json.loads(line)
            seq, at = last["seq"], last.get("time", 0)  # on that host's clock
            gap = _event("gap", seq + 1, at, part="mirror", message=_CUT_SHORT)
            self._write(process, [gap, _event("end", seq + 2, at, steps=steps)], is_last=True)

    def _is_lost(self, number: int) -> bool:
        if self._store.arrivals("batches") < number:
            return False
        self._missed_since = self._missed_since or time.monotonic()
        return time.monotonic() - self._missed_since > _LOST_SECONDS

    def _write(self, process: str, lines: list[str], is_last: bool) -> None:
        if not _PROCESS.fullmatch(process):
            return
        # A slow file system may show a rank's own record only now. That one is left alone.
        mode = "a" if process in self._open else "x"
        path = self._folder.path / f"{process}{RECORD_SUFFIX}"
        if process not in self._thinners:
            quota = Quota.of(1, self._group.size)
            self._thinners[process] = Thinner(path, quota, lambda: self._writing)
        thinner = self._thinners[process]
        kept = [line for line in lines if not (thinner.is_overdue and is_metric(line))]
        with self._writing, contextlib.suppress(OSError), open(path, f"{mode}b") as file:
            file.write("".join(f"{line}\n" for line in kept).encode())
            self._open[process] = lines[-1] if lines else self._open.get(process, '{"seq":0}')
            thinner.wrote(sum(len(line) + 1 for line in kept if is_metric(line)))
        thinner.start_if_due()
        if is_last:
            self._open.pop(process, None)


def _event(type: str, seq: int, at: float, **fields: Any) -> str:
    return encode({"type": type, "seq": seq, "time": round(at, 3), **fields})
