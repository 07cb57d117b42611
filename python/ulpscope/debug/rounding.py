"""Looks for 16-bit rounding in what led to a fault in the loss code.

Each answer completes "Its operands ...", and is None if there is no sign of rounding.
"""

from collections.abc import Iterator

import torch
from torch.nn import Module

from ..observe.measure import Reading, dtype_name
from ..observe.samples import fits_16_bits, looks_rounded
from ..replay.model_call import ModelCall
from ..replay.provenance import Operation, Value

_WIDE = (torch.float32, torch.float64)
_FROM_A_MODEL = ("output", "unfollowed", "gradient")


def any_rounding(operation: Operation, calls: list[ModelCall]) -> str | None:
    """For an operation that could not be run again."""
    values = list(_history(operation.operands))
    if narrow := next((it for it in values if it.reading.dtype not in _WIDE), None):
        return f"come from {dtype_name(narrow.reading.dtype)} values"
    return _in_sources(values, calls)


def rounding_in_constants(operation: Operation, calls: list[ModelCall]) -> str | None:
    """For one that fails again in float32, which takes whatever has no gradient as it was."""
    trained = [call.label for call in calls if call.had_backward]
    culprits = operation.operands[-1:] if operation.hits_zero else operation.operands
    values = list(_history(culprits))
    if any(it.role in _FROM_A_MODEL and it.label in (None, *trained) for it in values):
        return None
    return _in_sources(values, calls) if values else None


def _in_sources(values: list[Value], calls: list[ModelCall]) -> str | None:
    """The trace does not see what went through Python's numbers, or was made before it began.

    Such a value is judged by its bits, and by the models that ran.
    """
    if not (mixed := [call for call in calls if _is_mixed(call)]):
        return None
    if any(it.role in _FROM_A_MODEL for it in values):
        return "come from a model that ran in 16 bits"
    # A copy of the trained model gives reference logits. Another model may give rewards.
    trained = [_outline(call.module) for call in calls if call.had_backward]
    if other := next((it for it in mixed if _outline(it.module) not in trained), None):
        return f"may come from {other.label.name}, which ran in 16 bits"
    if any(_may_be_rounded(it) for it in values if not _sources(it)):
        return "come from values that may have been rounded to 16 bits earlier"
    return None


def _history(values: list[Value]) -> Iterator[Value]:
    seen, waiting = set(values), list(values)
    while waiting:
        yield (value := waiting.pop())
        waiting += (earlier := [it for it in _sources(value) if it not in seen])
        seen.update(earlier)


def _sources(value: Value) -> list[Value]:
    if value.made_by:
        return value.made_by.operands
    if value.earlier:
        return list(value.earlier)
    # Going into a model would take a replay.
    same = value.same_as() if value.same_as and value.role is None else None
    return [same] if same else []


def _may_be_rounded(value: Value) -> bool:
    ends = value.reading.numbers[:2]
    if value.kept is not None and Reading(value.kept).numbers == ends:
        return looks_rounded(value.kept)
    if not value.reading.is_finite:  # It was missing or broken before the step.
        return value.reading.dtype not in _WIDE
    # Only its range is known, and values between two simple ends may be anything.
    bounds = torch.tensor(ends, dtype=torch.float64, device="cpu")
    return fits_16_bits(bounds) if len(set(ends)) > 1 else looks_rounded(bounds)


def _is_mixed(call: ModelCall) -> bool:
    weights = call.module.parameters() if call.module is not None else ()
    return any(it.dtype not in _WIDE for it in weights) or any(call.autocast.values())


def _outline(model: Module | None) -> list[torch.Size]:
    return [] if model is None else [weight.shape for weight in model.parameters()]
