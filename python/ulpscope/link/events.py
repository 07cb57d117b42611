"""The event log: numbers each event, records it, and keeps recent ones for the socket."""

from __future__ import annotations

import itertools
import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..core.clock import now
from ..core.log import Json
from ..core.redact import redact_fields
from .heartbeat import RECENT_STEPS
from .thinning import SHARES

if TYPE_CHECKING:
    from .quota import Quota
    from .record import Record

RECORD_FORMAT = 1

_RECENT_BYTES = 4 << 20
_MAX_EARLY_EVENTS = 4096
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode(fields: Json) -> str:
    """Returns a line of JSON without the fields that are None. Their names need no escaping."""
    parts = []
    for name, value in fields.items():
        # Every step has only these, and the encoder takes longer to set up than they to write.
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            parts.append(f'"{name}":{value!r}')
        elif value is not None:
            parts.append(f'"{name}":{_ENCODER.encode(_json_safe(value))}')
    return f"{{{','.join(parts)}}}"


def _json_safe(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {
            key: item if type(item) in (int, str) else _json_safe(item)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return value


class EventLog:
    """Numbers the events and records them. Readers poll `since`, so none needs a queue."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.lock = threading.RLock()  # a signal handler may save a checkpoint mid-emit
        self._recent: deque[str] = deque()
        self._recent_bytes = 0
        self.next = 0
        self._buffered: deque[Json] = deque(maxlen=RECENT_STEPS)
        self._buffered_since_step = 0
        self._steps_to_keep = 0
        self._findings: set[int] = set()
        # Called under the lock with each event that is no metric, once its secrets are hidden.
        self.on_event: Callable[[str, Json], object] | None = None
        self._early: deque[tuple[str, Json]] = deque(maxlen=_MAX_EARLY_EVENTS)

    @property
    def quota(self) -> Quota:
        return self._record.quota

    @property
    def is_open(self) -> bool:
        """False in a process that has not yet shown that it trains. Its events wait in memory."""
        return self._record.is_open

    def open(self, quota: Quota, **start: Any) -> None:
        """Opens the record, and writes the `start` event and then those that have waited."""
        with self.lock:
            self._record.open(quota)
            self.emit("start", format=RECORD_FORMAT, **start)
            while self._early:
                self._append(*self._early.popleft())

    @property
    def is_full(self) -> bool:
        """Whether thinning has fallen behind, so that routine metrics should be left out."""
        return self._record.is_open and self._record.thinner.is_overdue

    def emit(self, type: str, **fields: Any) -> int:
        """Appends an event, without its fields that are None. Returns its size in bytes."""
        with self.lock:
            if type == "step":
                self._buffered_since_step = 0
                self._steps_to_keep -= self._steps_to_keep > 0
            elif self._is_new_fault(type, fields):
                self._write_buffered(len(self._buffered))
                self._steps_to_keep = RECENT_STEPS
            elif type in ("restore", "stopped", "end"):
                self._write_buffered(min(self._buffered_since_step, len(self._buffered)))
            return self._append(type, {"time": round(now(), 3), **fields})

    def buffer_step(self, **fields: Any) -> None:
        """Buffers a step, which is recorded only if it is the last or is close to a fault."""
        if self._steps_to_keep:
            self.emit("step", **fields)
            return
        fields = {"time": round(now(), 3), **fields}
        self._buffered.append(fields)
        self._buffered_since_step += 1
        self._record.heartbeat.buffer(encode({"type": "step", "seq": self.next, **fields}))

    def _is_new_fault(self, type: str, fields: Json) -> bool:
        if type != "finding":
            return type == "failure" or (type == "restore" and fields.get("from") is not None)
        is_new = fields["finding"]["id"] not in self._findings  # and not just an updated count
        self._findings.add(fields["finding"]["id"])
        return is_new

    def _write_buffered(self, count: int) -> None:
        """Records the latest `count` buffered steps."""
        steps = [self._buffered.pop() for _ in range(count)][::-1]
        # `step` events must stay in order, so those before the last recorded one go in `backfill`.
        late = max(0, count - self._buffered_since_step)
        self._buffered_since_step = 0
        if late:
            self._append("backfill", {"time": round(now(), 3), "steps": steps[:late]})
        for step in steps[late:]:
            self._append("step", step)

    def _append(self, type: str, fields: Json) -> int:
        if not self._record.is_open:
            self._early.append((type, fields))
            return 0
        is_metric = type in SHARES
        if not is_metric:  # Metrics have no free text, and searching would slow each step.
            fields = redact_fields(fields)
        line = encode({"type": type, "seq": self.next, **fields})
        self.next += 1
        self._recent.append(line)
        self._recent_bytes += len(line)
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 1:
            self._recent_bytes -= len(self._recent.popleft())
        self._record.append(line, is_metric=is_metric)
        if self.on_event and not is_metric:
            self.on_event(type, fields)
        return len(line)

    def since(self, start: int) -> tuple[Iterator[str], int]:
        """Returns the events numbered `start` and later, and the number to ask for next."""
        with self.lock:
            stop = self.next
            oldest = stop - len(self._recent)
            recent = [self._recent[seq - stop] for seq in range(max(start, oldest), stop)]
        older = self._record.read(start, oldest) if start < oldest else ()
        return itertools.chain(older, recent), max(start, stop)
