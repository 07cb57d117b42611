"""Keeps the probe's time and its record small, however long the run."""

from __future__ import annotations

import time


class TimeBudget:
    """Some seconds up front, and then a share of the run's time."""

    def __init__(self, up_front: float, share: float) -> None:
        self._started = time.monotonic()
        self._balance = up_front
        self._share = share

    @property
    def has_room(self) -> bool:
        return self._balance + self._share * (time.monotonic() - self._started) > 0

    def spend(self, seconds: float) -> None:
        self._balance -= seconds


class Thinning:
    """A stride that doubles with every 16 MiB written, so that size grows with the log of time."""

    _BYTES_PER_DOUBLING = 16 << 20

    def __init__(self) -> None:
        self._written = 0

    @property
    def stride(self) -> int:
        return 1 << (self._written // self._BYTES_PER_DOUBLING)

    def wrote(self, size: int) -> None:
        self._written += size


class AuditPace:
    """Audits come about once a second, and sooner at the start, when dtypes are news."""

    _BYTES_PER_SECOND = 20_000

    def __init__(self) -> None:
        self.budget = TimeBudget(up_front=5.0, share=0.01)
        self._thinning = Thinning()
        self._not_before = 0.0

    def is_due(self, step: int) -> bool:
        early = step.bit_count() <= 1 and self._thinning.stride == 1
        return (early or time.monotonic() >= self._not_before) and self.budget.has_room

    def wrote(self, size: int) -> None:
        self._thinning.wrote(size)
        wait = max(1.0, size / self._BYTES_PER_SECOND) * self._thinning.stride
        self._not_before = time.monotonic() + wait
