"""Keeps the probe's time and its record small, however long the run."""

from __future__ import annotations

import time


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

    _BYTES_PER_DOUBLING = 16 << 20

    def __init__(self) -> None:
        self._written = 0

    @property
    def stride(self) -> int:
        return 1 << (self._written // self._BYTES_PER_DOUBLING)

    def wrote(self, size: int) -> None:
        self._written += size


class LayersPace:
    """Ranges are recorded about once a second, and sooner at the start, when dtypes are news."""

    _BYTES_PER_SECOND = 20_000

    def __init__(self) -> None:
        self._thinning = Thinning()
        self._not_before = 0.0

    def is_due(self, step: int) -> bool:
        early = step.bit_count() <= 1 and self._thinning.stride == 1
        return early or time.monotonic() >= self._not_before

    def wrote(self, size: int) -> None:
        self._thinning.wrote(size)
        wait = max(1.0, size / self._BYTES_PER_SECOND) * self._thinning.stride
        self._not_before = time.monotonic() + wait
