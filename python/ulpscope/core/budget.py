"""Limits on the time that the probe takes from a run."""

import contextlib
import math
from collections.abc import Iterator

from . import clock

# Of the run's time, as the probe clocks it. With the caches that they evict, they come to 1%.
AUDITS_SHARE, PROFILES_SHARE = 0.006, 0.002


class Budget:
    """Allows `up_front` seconds of work at the start, and after that `share` of the run's time."""

    def __init__(self, up_front: float, share: float) -> None:
        self._up_front = up_front
        self._share = share
        self._as_of = clock.timer()
        self.refill()

    def refill(self) -> None:
        self._balance = self._up_front
        self._last_cost = 0.0

    def end_start_up(self) -> None:
        """Lets the rest of the seconds for the start lapse."""
        self._balance = min(self._balance, 0.0)

    def spend(self, seconds: float) -> None:
        self._balance -= seconds
        self._last_cost += seconds

    @contextlib.contextmanager
    def charged(self, factor: float = 1) -> Iterator[None]:
        """Spends the time that the block takes, multiplied by `factor`."""
        started = clock.timer()
        try:
            yield
        finally:
            self.spend(factor * (clock.timer() - started))


class TimeBudget(Budget):
    """A budget for work that may be needed at any moment."""

    @property
    def has_room(self) -> bool:
        now = clock.timer()
        # The cap stops hours of waiting from building up credit for many slow steps.
        self._balance = min(self._balance + self._share * (now - self._as_of), self._up_front)
        self._as_of = now
        return self._balance > 0


class StrideBudget(Budget):
    """A budget for recurring work: on every step at first, then on multiples of a power of two.

    Each process picks the power by its own clock. Any two ranks or runs therefore both do the work
    on every multiple of the larger stride.
    """

    _last_step: int | None = None
    _is_full, _full_cost = False, 0.0

    @property
    def is_spent(self) -> bool:
        """Whether the seconds for the start have been used."""
        return self._balance <= 0

    def takes(self, step: int) -> bool:
        """Returns whether the work is done on this step. If so, what is spent next is its cost."""
        if step == self._last_step:
            return True
        if step % self.stride_at(step):
            return False
        self.begin(step)
        return True

    def mark_full(self) -> None:
        """Notes that this step gets the costlier kind of work, which the stride must allow for."""
        self._is_full = True

    def begin(self, step: int) -> None:
        if self._is_full:
            self._is_full, self._full_cost = False, self._last_cost
        self._last_step, self._last_cost, self._as_of = step, 0.0, clock.timer()

    def stride_at(self, step: int) -> int:
        """Returns the smallest power of two that keeps the last cost within the share."""
        if not self.is_spent or self._last_step is None or step <= self._last_step:
            return 1
        step_seconds = (clock.timer() - self._as_of) / (step - self._last_step)
        return stride_for(max(self._last_cost, self._full_cost), self._share, step_seconds)


def stride_for(cost: float, share: float, step_seconds: float) -> int:
    """Returns the smallest power of two of steps, of whose time `cost` is at most `share`."""
    steps = math.ceil(cost / (share * max(step_seconds, 1e-9)))
    return 1 << max(steps - 1, 0).bit_length()
