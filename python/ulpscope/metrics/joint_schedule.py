"""Chooses the steps on which all ranks meet, to audit compiled code that is spread over them.

Each rank paces its other audits by its own clock. A replay needs them all on the same step, so at
each meeting rank 0 names the next, and no step in between waits for another rank.
"""

import math

from ..core import clock
from ..core.budget import AUDITS_SHARE, stride_for
from ..replay.blocks import sharding_of
from ..step.context import Context

MAX_RANKS = 64  # A joint replay connects each rank to every other.
MAX_SECONDS = 60.0  # The job stands still meanwhile, and may be told to save and exit.

_SECONDS_AT_START = 5.0
_BYTES_PER_SECOND = 1e9  # a guess for shards that go through host memory, until one has been timed


class JointSchedule:
    def __init__(self, context: Context) -> None:
        self._context = context
        weights = (it for block in sharding_of(context.models).blocks for it in block.weights)
        size = sum(math.prod(it.shape) * it.dtype.itemsize for it in weights)
        self._cost = 2 * size / _BYTES_PER_SECOND  # Backward gathers each block again.
        self._is_paid_for = self._cost <= _SECONDS_AT_START
        # Each rank that replays fetches the whole model, so in a large job only the first does.
        ranks = context.identity
        self._is_auditor = not ranks.rank or self._cost * ranks.world_size <= _SECONDS_AT_START
        self._last: tuple[int, float] | None = None  # the last meeting's step, and when it ended
        self.due: float = 0  # the step of the next

    @property
    def replays(self) -> bool:
        """Whether this rank replays its own step at the next meeting."""
        return self._is_auditor and self._is_paid_for

    def next_after(self, step: int, started: float, *, has_replayed: bool) -> int | None:
        """Ends a meeting, and returns the step for the next. None if a replay takes too long."""
        now = clock.timer()
        last, self._last = self._last, (step, now)
        self._cost = now - started if has_replayed else self._cost
        if self._cost > MAX_SECONDS:
            return None
        if last is None or step <= last[0]:  # The first step's time was mostly the compiler's.
            return step + 1
        if self._is_paid_for and not self._context.audits.is_spent:
            return step + 1
        self._is_paid_for = True
        stride = stride_for(self._cost, AUDITS_SHARE, (started - last[1]) / (step - last[0]))
        return ((step + stride // 2) // stride + 1) * stride
