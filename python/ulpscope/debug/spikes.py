"""Detects a spike in the loss, as distinct from its usual noise."""

import itertools
import math
import statistics
from collections import deque

_WINDOW = 32  # steps
_MIN_HISTORY = 16
_RECENT = 8
_DEVIATIONS = 8
_MIN_RISE = 0.2  # of the usual loss, so that a tiny rise in a very smooth loss is no spike
_CHANGE_TO_DEVIATION = 1.4826 / math.sqrt(2)  # for normal noise


class Spikes:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_WINDOW + 1)

    def add(self, loss: float | None) -> None:
        if loss is not None and math.isfinite(loss):
            self._losses.append(loss)

    def describe_latest(self) -> str | None:
        """Describes the spike that begins at the latest loss. Returns None if none begins there."""
        if len(self._losses) <= _MIN_HISTORY:
            return None
        *before, loss = self._losses
        usual = statistics.median(before[-_RECENT:])
        # From step to step, since a loss that is falling fast is spread wide without any noise.
        changes = (abs(later - earlier) for earlier, later in itertools.pairwise(before))
        noise = _CHANGE_TO_DEVIATION * statistics.median(changes)
        limit = usual + max(_DEVIATIONS * noise, _MIN_RISE * abs(usual))
        if loss <= limit or before[-1] > limit:
            return None
        return f"The loss jumped to {loss:.4g}, from about {usual:.4g} on the steps before."
