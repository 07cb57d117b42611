"""Defines a spike, one value far above the noise of its series, and a shift, a lasting rise."""

import itertools
import math
import operator
import statistics
from collections import deque
from dataclasses import dataclass

_WINDOW = 128  # steps
_MIN_HISTORY = 16
_REFRESH = 8  # steps between updates of the level, so that most steps only compare two floats
_SPANS = (8, 32, 64)  # The lowest of their medians is the level, so a slow rise does not lift it.
_DEVIATIONS = 6
_CHANGE_TO_DEVIATION = 1.4826 / math.sqrt(2)  # for normal noise
_RARE_RISES = 2  # More than this many rises of one size in the window are noise.
_OF_PROGRESS = 0.01  # A rise is negligible under this share of the fall since the start.
_SHIFT_SPANS = 3  # of `_REFRESH` steps in a row, each with a high median


@dataclass(frozen=True)
class Level:
    usual: float
    noise: float  # a standard deviation
    limit: float  # A value above it is a spike.
    tolerance: float  # A level that is no further above `usual` counts as the same.


@dataclass(frozen=True)
class Shift:
    before: float
    now: float
    steps: int  # for which it has lasted


class Series:
    def __init__(self, least_rise: float, margin: float) -> None:
        """A spike rises by `least_rise` times the usual value, and `margin` times a common rise."""
        self._margin = margin
        self._least_rise = least_rise
        self.values: deque[float] = deque(maxlen=_WINDOW)
        self.level: Level | None = None
        self._due = _MIN_HISTORY
        self._first: float | None = None
        self._lowest = math.inf
        # It has changed sign or risen without a spike, so it is no measure of progress.
        self.has_wandered = False
        self.shift: Shift | None = None  # Whoever reports it clears it.
        self._calm: Level | None = None  # from before the latest spans with a high median
        self._high_spans = 0

    def add(self, value: float, *, is_settled: bool = True) -> Level | None:
        """Returns the level before this value if the value is a spike.

        `is_settled` is false while an earlier spike may account for a rise.
        """
        level = self.level
        self.values.append(value)
        self._due -= 1
        if not self._due:
            self._due = _REFRESH
            self._refresh(is_settled)
        return level if level and value > level.limit else None

    def recent(self, count: int) -> list[float]:
        """Returns the latest values, newest first."""
        return list(itertools.islice(reversed(self.values), count))

    def start_anew(self) -> None:
        """Takes the latest values as usual, once a spike has left the series at another level."""
        self.values = deque(self.recent(_MIN_HISTORY)[::-1], maxlen=_WINDOW)
        self._lowest = math.inf
        self._refresh(is_settled=False)

    def _refresh(self, is_settled: bool) -> None:
        values = list(self.values)
        medians = [statistics.median(values[-span:]) for span in _SPANS]
        usual = min(medians)
        self._first = statistics.median(values[:5]) if self._first is None else self._first
        progress = max(self._first - usual, 0.0)
        # From step to step, since a loss that is falling fast is spread wide without any noise.
        changes = list(map(operator.sub, values[1:], values))
        noise = _CHANGE_TO_DEVIATION * statistics.median(map(abs, changes[-32:]))
        common_rise = sorted(changes)[-1 - _RARE_RISES]
        least = max(self._least_rise * abs(usual), _OF_PROGRESS * progress)
        limit = usual + max(_DEVIATIONS * noise, self._margin * common_rise, least)
        tolerance = max(2 * noise, self._least_rise * abs(usual) / 2, 2 * _OF_PROGRESS * progress)
        self.level = Level(usual, noise, limit, tolerance)
        self._look_for_shift(values, medians[0], is_settled)
        if is_settled:
            self._lowest = min(self._lowest, usual)
            has_risen = usual > self._lowest + 3 * tolerance
            self.has_wandered |= has_risen or min(values[-32:]) < 0 < max(values[-32:])

    def _look_for_shift(self, values: list[float], latest: float, is_settled: bool) -> None:
        """A median has much less noise than one value, so it shows a rise that is no spike."""
        calm = self._calm
        least = max(calm.tolerance, self._least_rise * abs(calm.usual)) if calm else 0.0
        if not (calm and is_settled and latest > calm.usual + least) or self.has_wandered:
            self._calm, self._high_spans = self.level, 0
            return
        self._high_spans += 1
        if self._high_spans == _SHIFT_SPANS:
            count = (_SHIFT_SPANS + 1) * _REFRESH
            newest, earlier = values[-count:][::-1], values[-2 * count : -count]
            now = statistics.median(newest[:-_REFRESH])
            if sum(it >= now for it in earlier) > _RARE_RISES:  # as where the noise has a long tail
                return
            # It began where the values since then are furthest above the middle, in all.
            sums = list(itertools.accumulate(it - (calm.usual + now) / 2 for it in newest))
            self.shift = Shift(calm.usual, now, sums.index(max(sums)) + 1)
