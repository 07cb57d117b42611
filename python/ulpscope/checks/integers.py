"""Positions and other integers that round to the same value in a 16-bit float."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.findings import Explanation
from ..core.frames import Stack, place_of
from ..core.kinds import Kind
from ..observe.measure import Reading, dtype_name, values_of
from ..observe.operations import CASTS, Finisher
from ..observe.samples import is_narrow
from ..replay.provenance import ByStorage
from .check import Check, FunctionCall

INTEGER_COLLISION = Kind(
    "integer-collision",
    "error",
    "Positions or other integers were put into a 16-bit float, where a tenth or more of them "
    "fall together. bfloat16 counts only to 256, and float16 to 2048.",
    "Keep positions in an integer dtype or float32, compute angles from them with autocast "
    "off, and cast only the result.",
)

# These cast an operand themselves: by type promotion, or under autocast.
_MIXING = {"mul", "div", "add", "sub", "outer", "einsum", "matmul", "mm", "bmm"}
_COUNTING = {"sum", "count_nonzero", "bincount"}
_MIN_DISTINCT = 16
_MIN_LOST = 0.1
_MAX_VALUES = 1 << 17


class IntegerCollision(Check):
    in_forward = frozenset({"arange", *CASTS, *_MIXING, *_COUNTING})

    def reset(self) -> None:
        # Results of counting, such as lengths. Rounding those is harmless.
        self._amounts: ByStorage[bool] = ByStorage()

    def operation(self, call: FunctionCall) -> Finisher:
        return functools.partial(self._finish, call)

    def _finish(self, call: FunctionCall, result: Any) -> None:
        if call.name in _COUNTING and isinstance(result, Tensor) and not result.is_floating_point():
            self._amounts[result] = True
        if not is_narrow(result) or call.name in _COUNTING:
            return
        if call.name == "arange":
            if all(isinstance(bound, int) for bound in call.args):
                self._measure(call, torch.arange(*call.args, device=result.device), result)
            return
        operands = call.args[:1] if call.name in CASTS else call.args
        for operand in operands:
            if _may_hold_integers(operand) and not self._amounts.get(operand):
                self._measure(call, operand, result)

    def _measure(self, call: FunctionCall, source: Tensor, result: Tensor) -> None:
        values = values_of(source)
        if values is None:
            return
        first = torch.arange(min(values.numel(), _MAX_VALUES), device=values.device)
        values = values.take(first)  # since `reshape` would copy all of an expanded mask
        ordered = values.sort().values
        # Positions count up by one. Other integers matter only as ids that a model casts, since
        # those that the loss code casts are targets.
        stack = self.context.here()
        in_sequence = (values.diff() == 1).float().mean() >= 0.5
        is_in_model = any(frame.model for frame in stack)
        is_id = is_in_model and call.name in CASTS and not values.is_floating_point()
        narrowed = ordered.to(result.dtype)
        distinct = [(t[1:] != t[:-1]).count_nonzero() + 1 for t in (ordered, narrowed)]
        report = functools.partial(self._report, call.name, stack, Reading(source), result.dtype)
        self.later([*distinct, in_sequence | is_id], report)

    def _report(
        self, op: str, stack: Stack, source: Reading, dtype: torch.dtype, *numbers: float
    ) -> None:
        before, after, are_positions = numbers
        if are_positions and before >= _MIN_DISTINCT and after <= before * (1 - _MIN_LOST):
            values = "one value" if after == 1 else f"{after:,.0f} values"
            message = (
                f"In {place_of(stack)}, {before:,.0f} different integers up to "
                f"{source.numbers[1]:,.0f} collide into {values} in {dtype_name(dtype)}."
            )
            explanation = Explanation(INTEGER_COLLISION, message)
            self.report(explanation, "forward", stack, op=op, integers=source)


def _may_hold_integers(operand: object) -> bool:
    """Returns whether it may hold positions or ids.

    Narrower integers are pixels or audio. Positions in float32 have at most two long axes.
    """
    if not isinstance(operand, Tensor) or operand.numel() < _MIN_DISTINCT:
        return False
    if operand.dtype in (torch.int64, torch.int32):
        return True
    long_axes = sum(size > 1 for size in operand.shape)
    return operand.dtype == torch.float32 and not operand.requires_grad and long_axes <= 2
