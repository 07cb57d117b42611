"""Samples and summaries of tensors, for the checks and their findings."""

import torch
from torch import Tensor

from ..core.log import Json
from .measure import Reading, unseen, values_of

_SAMPLE = 4096
_NARROW = (torch.float16, torch.bfloat16)


def sample(tensor: Tensor) -> Tensor | None:
    """Copies evenly spread values, which are at the same positions on every call."""
    values = values_of(tensor) if not tensor.is_sparse else None
    if values is None:
        return None
    stride = values.numel() // _SAMPLE | 1  # It is odd, so that it does not stay in one column.
    if values.is_contiguous():
        return values.view(-1)[::stride].clone()
    return values.take(torch.arange(0, values.numel(), stride, device=values.device))


def is_narrow(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() == 2


def looks_rounded(tensor: Tensor) -> bool:
    """Whether wide values all fit a 16-bit format, other than as labels, masks and scores do."""
    with unseen():
        if (values := sample(tensor)) is None:
            return False
        values = values[values.isfinite()]
        return bool((values * 4).frac().any()) and fits_16_bits(values)


def fits_16_bits(values: Tensor) -> bool:
    return any(values.equal(values.to(it).to(values.dtype)) for it in _NARROW)


def evidence(**tensors: Tensor | Reading) -> list[Json]:
    """Summarises the tensors for a finding, under the names of the keywords."""
    readings = {
        name: tensor if isinstance(tensor, Reading) else Reading(tensor, thorough=True)
        for name, tensor in tensors.items()
    }
    return [{"name": name, **reading.summary()} for name, reading in readings.items()]
