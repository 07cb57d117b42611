"""A cast to fp8 that flushes or saturates much of a tensor."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.findings import Explanation, percent
from ..core.frames import Stack, place_of
from ..core.kinds import Kind
from ..observe.measure import Reading, dtype_name
from ..observe.operations import CASTS, Finisher
from ..observe.samples import sample
from .check import Check, FunctionCall

FP8_RANGE = Kind(
    "fp8-range",
    "warning",
    "A cast to fp8 flushed much of a tensor to zero (half its values, or a tenth that carry 1% "
    "of its energy), or saturated it (1% past the limit, or 15% clamped to it).",
    "Scale by the tensor's own largest value before the cast, with a scale per row or block if "
    "it has outliers. Check Layer compares the recipes.",
)

_MIN_VALUES = 64


class Fp8Range(Check):
    in_forward = CASTS

    def operation(self, call: FunctionCall) -> Finisher:
        return functools.partial(self._finish, call.args[0])

    def _finish(self, source: Any, result: Any) -> None:
        if not (_is_fp8(result) and isinstance(source, Tensor) and not _is_fp8(source)):
            return
        if source.numel() < _MIN_VALUES or (values := sample(source)) is None:
            return
        size, limits = values.float().abs(), torch.finfo(result.dtype)
        flushed = (size > 0) & (size.to(result.dtype).float() == 0)
        energy = (size / size.amax()).square()
        measures = [
            (size > 0).count_nonzero(),
            flushed.count_nonzero(),
            (energy * flushed).sum() / energy.sum(),
            (size > limits.max * (1 + limits.eps)).count_nonzero(),
            (size >= limits.max).count_nonzero(),
        ]
        report = functools.partial(self._report, self.context.here(), Reading(source), result.dtype)
        self.later(measures, report)

    def _report(self, stack: Stack, source: Reading, dtype: torch.dtype, *numbers: float) -> None:
        nonzero, flushed, lost_energy, past_limit, at_limit = numbers
        if nonzero < _MIN_VALUES:
            return
        # A scale for each block of 16 puts a sixteenth of the values at the limit, by design.
        if past_limit >= 0.01 * nonzero or 0.15 * nonzero <= at_limit < nonzero:
            harm = f"saturated {percent(at_limit / nonzero)} of the non-zero values"
        elif flushed >= 0.5 * nonzero or (flushed >= 0.1 * nonzero and lost_energy >= 0.01):
            harm = f"flushed {percent(flushed / nonzero)} of the non-zero values to zero"
        else:
            return
        message = f"The cast to {dtype_name(dtype)} in {place_of(stack)} {harm}."
        self.report(Explanation(FP8_RANGE, message), "forward", stack, op="to", source=source)


def _is_fp8(tensor: object) -> bool:
    name = dtype_name(tensor.dtype) if isinstance(tensor, Tensor) else ""
    return name.startswith(("float8_e4m3", "float8_e5m2"))
