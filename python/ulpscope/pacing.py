"""Keeps the probe's time and its record small, however long the run."""

from __future__ import annotations

import time
from typing import Any, ClassVar

from .link.events import EventLog


class TimeBudget:
    """Some seconds up front, and then a share of the run's time."""

    def __init__(self, up_front: float, share: float) -> None:
        self._up_front = up_front
        self._share = share
        self._balance = up_front
        self._as_of = time.monotonic()

    @property
    def has_room(self) -> bool:
        now = time.monotonic()
        # Capped, or hours of waiting would pay for a long stretch of slow steps.
        self._balance = min(self._balance + self._share * (now - self._as_of), self._up_front)
        self._as_of = now
        return self._balance > 0

    def spend(self, seconds: float) -> None:
        self._balance -= seconds

    def refill(self) -> None:
        self._balance = self._up_front


class Thinning:
    """A stride that doubles with every 16 MiB written, so that size grows with the log of time."""

    _RANK_0_BYTES = 16 << 20
    _OTHER_RANKS_BYTES = 2 << 20  # between them
    _LEAST_BYTES = 2 << 10
    _bytes_per_doubling: ClassVar[int] = _RANK_0_BYTES

    @classmethod
    def share_among(cls, rank: int, world_size: int) -> None:
        """Ranks step together, so one of them can tell the run's course for all."""
        share = max(cls._OTHER_RANKS_BYTES // max(1, world_size - 1), cls._LEAST_BYTES)
        cls._bytes_per_doubling = share if rank else cls._RANK_0_BYTES

    def __init__(self, share: float = 1.0) -> None:
        """`share` is the part of the process's allowance after which this stride doubles."""
        self._share = share
        self._written = 0

    @property
    def stride(self) -> int:
        return 1 << min(int(self._written / (self._share * self._bytes_per_doubling)), 40)

    def wrote(self, size: int) -> None:
        self._written += size


class StepPace:
    """Records every step at first, and later every second, every fourth and so on."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._thinning = Thinning()
        self._was_healthy = True
        self._latest = 0

    def record(self, *, is_healthy: bool, insist: bool, step: int, **fields: Any) -> None:
        stride = self._thinning.stride
        has_jumped = step - self._latest not in (0, 1)  # by a resume or a rollback
        is_news = is_healthy != self._was_healthy and stride < 64
        self._was_healthy, self._latest = is_healthy, step
        if step % stride == 0 or is_news or has_jumped or insist:
            self._thinning.wrote(self._log.emit("step", step=step, **fields))
        else:
            self._log.jot_step(step=step, **fields)


class LayersPace:
    """Ranges are recorded about once a second, and sooner at the start, when dtypes are news."""

    _BYTES_PER_SECOND = 20_000

    def __init__(self) -> None:
        self._thinning = Thinning(share=0.25)  # or ranges would be most of a long record
        self._not_before = 0.0

    def is_due(self, step: int) -> bool:
        early = step.bit_count() <= 1 and self._thinning.stride == 1
        return early or time.monotonic() >= self._not_before

    def wrote(self, size: int) -> None:
        self._thinning.wrote(size)
        wait = max(1.0, size / self._BYTES_PER_SECOND) * self._thinning.stride
        self._not_before = time.monotonic() + wait
