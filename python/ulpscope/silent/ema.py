"""A moving average of the weights, kept in a dtype that rounds its decay away."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding
from ..observe.measure import Reading, dtype_name
from ..observe.source import Frame, Stack, script_stack
from .check import Call, Check, Context, evidence, is_narrow, percent, sample

_MIN_SHARE = 0.75
_MIN_VALUES = 16
_MAX_TENSORS = 8  # on one step


class LostEmaUpdate(Check):
    between_steps = frozenset({"mul", "lerp", "foreach_mul", "foreach_lerp"})

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen = 0

    def step_ends(self) -> None:
        self._seen = 0

    def operation(self, call: Call) -> None:
        """`average * decay` or `lerp(average, weight, 1 - decay)`, in place or not."""
        is_lerp = call.name.endswith("lerp")
        factor = call.argument(2, "weight") if is_lerp else call.argument(1, "other")
        if not isinstance(factor, float) or not 0.9 < (1 - factor if is_lerp else factor) < 1:
            return
        averages = _listed(call.args[0])
        targets = _listed(call.argument(1, "end")) if is_lerp else averages
        for average, target in zip(averages, targets, strict=False):
            if self._seen < _MAX_TENSORS and is_narrow(average) and self._is_weight_shaped(average):
                self._seen += 1
                self._measure(average, target if is_lerp else None, factor)

    def _is_weight_shaped(self, tensor: Tensor) -> bool:
        tensors = self.context.models.tensors()
        return any(other.requires_grad and other.shape == tensor.shape for _, other in tensors)

    def _measure(self, average: Tensor, target: Tensor | None, factor: float) -> None:
        old = sample(average)
        towards = torch.zeros_like(old) if old is not None and target is None else None
        if target is not None and target.shape == average.shape:
            towards = sample(target)
        if old is None or towards is None:
            return
        weight = 1 - factor if target is None else factor
        new = old.float().lerp(towards.float(), weight).to(old.dtype)
        due = old != towards
        found = (f for f, t in self.context.models.tensors() if t.data_ptr() == average.data_ptr())
        report = functools.partial(
            self._report, script_stack(), next(found, None), Reading(average), 1 - weight
        )
        step = self.context.step
        counts = [(due & (new == old)).count_nonzero(), due.count_nonzero()]
        self.context.later(counts, functools.partial(report, step))

    def _report(
        self, stack: Stack, label: Frame | None, average: Reading, decay: float, *numbers: float
    ) -> None:
        step, still, due = numbers
        dtype = average.dtype
        # With a faster decay, a value stands still only while it is close to its target anyway.
        rounds_away = 1 - decay < torch.finfo(dtype).eps / 2
        if rounds_away and due >= _MIN_VALUES and still >= _MIN_SHARE * due:
            message = (
                f"An EMA update with decay {decay:.6g} is lost to rounding in {dtype_name(dtype)}: "
                f"{percent(still / due)} of the values stay as they were."
            )
            explanation = Explanation(kinds.LOST_EMA_UPDATE, message)
            finding = Finding(explanation, "optimizer", int(step), stack, label)
            finding.evidence = evidence(average=average)
            self.context.report(finding)


def _listed(operand: object) -> list[Tensor]:
    items = operand if isinstance(operand, list | tuple) else [operand]
    return [item for item in items if isinstance(item, Tensor)]
