"""Decides which routine metrics are written, so that the record stays small."""

from typing import Any

from ..core.budget import StrideBudget
from .events import EventLog


class Stride:
    """The steps between routine metrics: 1 at first, and later the stride of the rank's quota."""

    _SHARE_IN_FULL = 0.25  # of the quota, written before any step is skipped

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._written = 0

    @property
    def steps(self) -> int:
        quota = self._log.quota
        return 1 if self._written < self._SHARE_IN_FULL * quota.bytes else quota.stride

    def takes(self, step: int) -> bool:
        return step % self.steps == 0 and not self._log.is_full

    def wrote(self, size: int) -> None:
        self._written += size


class StepPace:
    """Records the steps on the stride, and any at which health changes or the number jumps."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._stride = Stride(log)
        self._was_healthy = True
        self._latest = 0

    def takes(self, step: int) -> bool:
        return self._stride.takes(step)

    def record(self, *, is_healthy: bool, force: bool, step: int, **fields: Any) -> None:
        has_jumped = step - self._latest not in (0, 1)  # by a resume or a rollback
        has_changed = is_healthy != self._was_healthy and not self._log.is_full
        self._was_healthy, self._latest = is_healthy, step
        if self._stride.takes(step) or has_changed or has_jumped or force:
            self._stride.wrote(self._log.emit("step", step=step, **fields))
        else:
            self._log.buffer_step(step=step, **fields)


class LayersPace:
    """Records layer ranges about once a second, and more often early on to show the dtypes."""

    _BYTES_PER_SECOND = 20_000

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._stride = Stride(log)
        self._budget = StrideBudget(up_front=0, share=1)

    def takes(self, step: int) -> bool:
        is_early = step.bit_count() <= 1 and self._stride.steps == 1
        return (is_early or self._budget.takes(step)) and not self._log.is_full

    def wrote(self, step: int, size: int) -> None:
        self._stride.wrote(size)
        self._budget.begin(step)
        self._budget.spend(max(1.0, size / self._BYTES_PER_SECOND) * self._stride.steps)
