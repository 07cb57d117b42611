"""Tells a jump in the loss from its noise."""

import itertools
import math
import statistics
from collections import deque

_WINDOW = 32  # steps
_LEAST_HISTORY = 16
_RECENT = 8
_DEVIATIONS = 8
_LEAST_RISE = 0.2  # of the usual loss, so that a very smooth one does not spike by a hair
_CHANGE_TO_DEVIATION = 1.4826 / math.sqrt(2)  # for normal noise


class Spikes:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_WINDOW + 1)

    def add(self, loss: float | None) -> None:
        if loss is not None and math.isfinite(loss):
            self._losses.append(loss)

    def describe_latest(self) -> str | None:
        """A sentence if the latest loss begins a spike. The steps that follow it do not."""
        if len(self._losses) <= _LEAST_HISTORY:
            return None
        *before, loss = self._losses
        usual = statistics.median(before[-_RECENT:])
        # From step to step, since a loss that is falling fast is spread wide without any noise.
        changes = (abs(later - earlier) for earlier, later in itertools.pairwise(before))
        noise = _CHANGE_TO_DEVIATION * statistics.median(changes)
        limit = usual + max(_DEVIATIONS * noise, _LEAST_RISE * abs(usual))
        if loss <= limit or before[-1] > limit:
            return None
        return f"The loss jumped to {loss:.4g}, from about {usual:.4g} on the steps before."
