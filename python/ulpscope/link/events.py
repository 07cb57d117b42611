from __future__ import annotations

import json
import math
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..clock import now
from .pulse import RECENT_STEPS

if TYPE_CHECKING:
    from .record import Record

RECORD_FORMAT = 1

Json = dict[str, Any]

_RECENT_BYTES = 4 << 20
_METRICS = ("step", "layers", "pace")


def encode(fields: Json) -> str:
    return json.dumps(_plain(fields), separators=(",", ":"), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


class EventLog:
    """Numbers the events and records them. Readers pull at their own pace, and hold no queue."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._lock = threading.RLock()  # a signal handler may save a checkpoint mid-emit
        self._recent: deque[str] = deque()
        self._recent_bytes = 0
        self._jotted: deque[Json] = deque(maxlen=RECENT_STEPS)
        self.next = 0

    def emit(self, type: str, **fields: Any) -> int:
        """Appends an event, without its fields that are None. Returns its size in bytes."""
        with self._lock:
            if type == "step":
                self._jotted.clear()
            elif type in ("failure", "restore", "end"):
                while self._jotted:
                    self._append("step", self._jotted.popleft())
            return self._append(type, {"time": round(now(), 3), **fields})

    def jot_step(self, **fields: Any) -> None:
        """A step that thinning leaves out. It counts after all if it is among the last."""
        fields = {"time": round(now(), 3), **fields}
        self._jotted.append(fields)
        self._record.pulse.jot(encode({"type": "step", "seq": self.next, **fields}))

    def _append(self, type: str, fields: Json) -> int:
        line = encode({"type": type, "seq": self.next, **fields})
        self.next += 1
        self._recent.append(line)
        self._recent_bytes += len(line)
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 1:
            self._recent_bytes -= len(self._recent.popleft())
        self._record.append(line, is_metric=type in _METRICS)
        return len(line)

    def since(self, start: int) -> tuple[Iterator[str], int]:
        """The events so far from `start` on, and the number after the last of them."""
        with self._lock:
            stop = self.next
            oldest = stop - len(self._recent)
            recent = [self._recent[seq - stop] for seq in range(max(start, oldest), stop)]

        def lines() -> Iterator[str]:
            if start < oldest:
                yield from self._record.read(start, oldest)
            yield from recent

        return lines(), max(start, stop)
