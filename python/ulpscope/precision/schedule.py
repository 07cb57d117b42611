"""Chooses the steps that are profiled without being asked for, within a budget of time."""

from __future__ import annotations

import math

from ..core import clock
from ..core.budget import PROFILES_SHARE

_UP_FRONT_SECONDS = 10.0
_START_UP_STEPS, _SECONDS_AFTER_START_UP = 64, 1.0  # What is left of the above then lapses.
_FIRST_GUESS = 8.0  # step times, until a profile has been timed
_LONGEST_STRIDE = 1024
_FOLLOW_UPS = 6  # An error in few samples does not show on every step.
_MAX_FOLLOW_UPS = 24
_MAX_SECONDS = 60.0  # Other ranks wait meanwhile, and a job may be told to save and exit.


class Schedule:
    """Powers of two from the start or a resume, and then every 1,024th step, as time allows."""

    def __init__(self) -> None:
        self._balance = _UP_FRONT_SECONDS
        self._as_of = clock.timer()
        self._steps = 0  # that this process has finished
        self._step_seconds = math.inf  # of the fastest
        self._cost: float | None = None
        self._follow_ups = 0
        self._follow_ups_left = _MAX_FOLLOW_UPS
        self._doublings = 1  # from one profiled step to the next

    def step_ended(self) -> bool:
        """Returns whether the next step is due."""
        self._steps += 1
        steps, now = self._steps, clock.timer()
        elapsed, self._as_of = now - self._as_of, now
        self._step_seconds = min(self._step_seconds, elapsed)
        cost = _FIRST_GUESS * self._step_seconds if self._cost is None else self._cost
        # The cap stops hours of waiting from paying for a long stretch of slow steps.
        self._balance = min(self._balance + PROFILES_SHARE * elapsed, max(_UP_FRONT_SECONDS, cost))
        if steps == _START_UP_STEPS + 1:
            self._balance = min(self._balance, _SECONDS_AFTER_START_UP)
        if self._follow_ups and self._follow_ups_left and self._balance > -_UP_FRONT_SECONDS:
            self._follow_ups -= 1
            self._follow_ups_left -= 1
            return True
        is_power = steps.bit_count() == 1 and (steps.bit_length() - 1) % self._doublings == 0
        is_due = is_power or steps % _LONGEST_STRIDE == 0
        return is_due and cost <= min(self._balance, _MAX_SECONDS)

    @property
    def seconds_allowed(self) -> float:
        """How long a profile may take before it is given up."""
        return min(max(2 * self._balance, 2 * (self._cost or 0), _UP_FRONT_SECONDS), _MAX_SECONDS)

    def spent(self, seconds: float, *, is_float32: bool) -> None:
        """A step that has nothing below float32 is looked at again only at powers of 32."""
        self._balance -= seconds
        self._cost = seconds
        self._doublings = 5 if is_float32 else 1

    def follow_up(self, is_wanted: bool | None) -> None:
        """Profiles the next steps too, to see whether something repeats. None changes nothing."""
        if is_wanted is not None:
            self._follow_ups = _FOLLOW_UPS if is_wanted else 0

    def retry(self) -> None:
        """Takes the next step in place of one that was skipped or interrupted."""
        self._follow_ups = max(self._follow_ups, 1)
