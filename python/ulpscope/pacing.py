"""Keeps the probe's time and its record small, however long the run."""

from __future__ import annotations

import time
from typing import Any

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


class Stride:
    """Steps from one routine metric to the next. A large job's ranks skip some, once under way."""

    _SHARE_IN_FULL = 0.25  # of the allowance

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._written = 0

    @property
    def steps(self) -> int:
        allowance = self._log.allowance
        return 1 if self._written < self._SHARE_IN_FULL * allowance.bytes else allowance.stride

    def takes(self, step: int) -> bool:
        return step % self.steps == 0 and not self._log.is_full

    def wrote(self, size: int) -> None:
        self._written += size


class StepPace:
    """Records the steps on the stride, and those that bring news."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._stride = Stride(log)
        self._was_healthy = True
        self._latest = 0

    def record(self, *, is_healthy: bool, insist: bool, step: int, **fields: Any) -> None:
        has_jumped = step - self._latest not in (0, 1)  # by a resume or a rollback
        is_news = is_healthy != self._was_healthy and not self._log.is_full
        self._was_healthy, self._latest = is_healthy, step
        if self._stride.takes(step) or is_news or has_jumped or insist:
            self._stride.wrote(self._log.emit("step", step=step, **fields))
        else:
            self._log.jot_step(step=step, **fields)


class LayersPace:
    """Ranges are recorded about once a second, and sooner at the start, when dtypes are news."""

    _BYTES_PER_SECOND = 20_000

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._stride = Stride(log)
        self._not_before = 0.0

    def is_due(self, step: int) -> bool:
        early = step.bit_count() <= 1 and self._stride.steps == 1
        return (early or time.monotonic() >= self._not_before) and not self._log.is_full

    def wrote(self, size: int) -> None:
        self._stride.wrote(size)
        wait = max(1.0, size / self._BYTES_PER_SECOND) * self._stride.steps
        self._not_before = time.monotonic() + wait
