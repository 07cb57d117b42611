"""A layer whose output keeps growing towards its dtype's limit."""

import math
import statistics

import torch
from torch import Tensor
from torch.nn import Module

from ..core import kinds
from ..core.findings import Explanation
from ..core.frames import Frame, Stack
from ..observe.measure import Reading, dtype_name, resolve
from ..step.context import Context
from ..step.step import Update
from .check import Check

_NEAR_BITS = 2.0
_MIN_LOST_BITS = 1.0
_MIN_POINTS = 12
_MAX_POINTS = 48


class _History:
    """Bits of headroom by step. Once full it drops every other point, so it spans the run."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self._stride = 1

    def add(self, step: int, bits: float) -> None:
        if not self.points or step >= self.points[-1][0] + self._stride:
            self.points.append((step, bits))
        if len(self.points) > _MAX_POINTS:
            self.points = self.points[::2]
            self._stride = max(1, (self.points[-1][0] - self.points[0][0]) // len(self.points))

    def steps_left(self) -> float | None:
        """Estimates the steps until overflow, if any. It uses medians, to ignore single spikes."""
        if len(self.points) < _MIN_POINTS:
            return None
        size = len(self.points) // 4
        quarters = [self.points[:size], *(self.points[-n * size :][:size] for n in (3, 2, 1))]
        steps, bits = (
            [statistics.median(point[axis] for point in quarter) for quarter in quarters]
            for axis in (0, 1)
        )
        falling = bits[1] > bits[2] > bits[3] and bits[0] - bits[3] >= _MIN_LOST_BITS
        if not falling or bits[3] >= _NEAR_BITS:
            return None
        left = bits[3] * (steps[3] - steps[2]) / (bits[2] - bits[3])
        return left if left <= steps[3] - steps[0] else None  # or it is levelling off


class LowHeadroom(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[Frame, _History] = {}

    def reset(self) -> None:
        self._outputs: dict[Frame, tuple[Reading, Stack]] = {}

    def layer_output(self, layer: Module, output: Tensor) -> None:
        # The other dtypes have a hundred bits to spare, and fp8 is scaled to its limit on purpose.
        label = self.context.models.label(layer) if output.dtype == torch.float16 else None
        if label and label not in self._outputs:
            self._outputs[label] = (Reading(output), self.context.here())

    def before_update(self, update: Update) -> None:
        resolve(reading for reading, _ in self._outputs.values())
        forecasts = []
        for label, (reading, _) in self._outputs.items():
            largest = max(map(abs, reading.numbers), default=0)
            if largest and reading.is_finite:
                history = self._histories.setdefault(label, _History())
                history.add(update.step.number, math.log2(torch.finfo(reading.dtype).max / largest))
                if (left := history.steps_left()) is not None:
                    forecasts.append((left, label, largest))
        related = (kinds.LOW_HEADROOM, kinds.OVERFLOW, kinds.HIDDEN_OVERFLOW)
        if forecasts and not self.context.findings.of_kind(*related):
            self._report(*min(forecasts, key=lambda forecast: forecast[0]))

    def _report(self, steps_left: float, label: Frame, largest: float) -> None:
        reading, stack = self._outputs[label]
        limit = torch.finfo(reading.dtype).max
        message = (
            f"{label.name} is heading for overflow: its output has grown to {largest:,.0f}, "
            f"{math.log2(limit / largest):.1f} bits below the {dtype_name(reading.dtype)} limit. "
            f"At this rate that is about {math.ceil(steps_left):,} steps away."
        )
        explanation = Explanation(kinds.LOW_HEADROOM, message)
        self.report(explanation, "forward", stack, label, output=reading)
